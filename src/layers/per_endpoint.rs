//! One inner client for each endpoint.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::Uri;
use http::header::HOST;
use pin_project_lite::pin_project;
use tower::Service;

use crate::message::Outgoing;
use crate::shared::{Clients, Placement};
use crate::types::Origin;

/// Sends each attempt through a client that is made for its endpoint. Place it inside the retry layer.
///
/// Use it when the endpoints are addresses and the certificate is for the service's name, or when a
/// client is bound to one server, as tonic's `Channel` is. There are ready-made ones for
/// [hyper](crate::hyper_rustls_0_27::per_endpoint), [reqwest](crate::reqwest_0_13::per_endpoint) and
/// [tonic](crate::tonic_0_14::per_endpoint).
///
/// The URI of each request gets the origin of its `Host` header, or else the [server name](Target::server_name).
/// A client is made at its endpoint's first attempt, and dropped when that endpoint has left the list.
///
/// A request that is not meant for the endpoints gets a client for its own origin, and the last 16 of
/// those are kept. But a request that a [health check](crate::Policy::health_check) makes to its
/// endpoint gets that endpoint's client.
///
/// `E` is the error of the clients.
///
/// # Names and proxies
///
/// - The service's name is the one given to `resolve` or `named`. An endpoint that is a host name, not an
///   address, keeps its own.
/// - A `Host` header that you set becomes the URI's authority, so that on HTTP/2 `:authority` agrees with
///   it. The certificate is still checked against the service's name. reqwest cannot do both, so there the
///   header is followed only without TLS, and only if it is a host name with the endpoint's port or none.
/// - With reqwest, the builder's proxy serves other origins, and a fallback that is a host name. Any other
///   endpoint is dialled directly.
///
/// # A credential for each tier
///
/// ```
/// use hyper_util::client::legacy::{Client, Error, connect::HttpConnector};
/// use hyper_util::rt::TokioExecutor;
/// use tower_http::set_header::SetRequestHeader;
/// use tower_safe_retry::PerEndpoint;
///
/// let clients = PerEndpoint::<_, Error>::new(|target| {
///     let client = Client::builder(TokioExecutor::new()).build::<_, String>(target.dial(HttpConnector::new()));
///     let token = if target.is_fallback() { "Bearer for-the-fallback" } else { "Bearer for-the-primary" };
///     SetRequestHeader::overriding(client, http::header::AUTHORIZATION, http::HeaderValue::from_static(token))
/// });
/// ```
pub struct PerEndpoint<S, E> {
    make: Arc<MakeClient<S, E>>,
    /// Tells this one's clients from those of others at the same endpoint.
    id: Arc<()>,
    others: Arc<Clients>,
    /// Whether the client takes from the URI which peer to dial and to verify.
    trusts_uri: bool,
}

type MakeClient<S, E> = dyn Fn(&Target) -> Result<S, E> + Send + Sync;

/// What one client of [`PerEndpoint`] is for.
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) address: Arc<Origin>,
    /// The server name with the endpoint's scheme and port.
    pub(crate) logical: Arc<Origin>,
    /// What the URI of each request has.
    #[allow(dead_code, reason = "only the adapters for reqwest and tonic read it")]
    pub(crate) origin: Arc<Origin>,
    is_fallback: bool,
    /// False for the origin of a request that is not meant for the endpoints.
    #[allow(dead_code, reason = "only the adapter for reqwest reads it")]
    pub(crate) is_endpoint: bool,
}

/// A connector that connects to one [`Target`], whatever the URI says. See [`Target::dial`].
#[derive(Clone, Debug)]
pub struct Dial<C> {
    connector: C,
    address: Uri,
}

impl<S, E> PerEndpoint<S, E> {
    /// Makes each client with `make_client`.
    ///
    /// **That client must connect to the target's address**, whatever the URI of a request says.
    /// Otherwise it would bypass the choice of an endpoint, and a `Host` header could send it anywhere.
    ///
    /// ```
    /// use hyper_util::client::legacy::{Client, connect::HttpConnector};
    /// use hyper_util::rt::TokioExecutor;
    /// use tower_safe_retry::{PerEndpoint, Target};
    ///
    /// let clients = PerEndpoint::<_, hyper_util::client::legacy::Error>::new(|target: &Target| {
    ///     Client::builder(TokioExecutor::new()).build::<_, String>(target.dial(HttpConnector::new()))
    /// });
    /// ```
    pub fn new(make_client: impl Fn(&Target) -> S + Send + Sync + 'static) -> Self {
        Self::try_new(move |target| Ok(make_client(target)))
    }

    /// Like [`new`](Self::new), where making a client can fail. The attempt then ends in that error.
    pub(crate) fn try_new(
        make_client: impl Fn(&Target) -> Result<S, E> + Send + Sync + 'static,
    ) -> Self {
        Self {
            make: Arc::new(make_client),
            id: Arc::default(),
            others: Arc::default(),
            trusts_uri: false,
        }
    }

    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn trusting_uri(self) -> Self {
        Self {
            trusts_uri: true,
            ..self
        }
    }
}

impl<S: Clone + Send + 'static, E> PerEndpoint<S, E> {
    /// Finds the client of a `request`, and gives that the origin which the client expects.
    pub(crate) fn client_for(
        &self,
        request: &mut impl Outgoing,
        placement: Option<Placement>,
    ) -> Result<S, E> {
        let head = request.head();
        let placement = placement.or_else(|| head.extension().cloned());
        let Some(placement) = placement.or_else(|| Placement::being_checked(head.uri)) else {
            let origin = Arc::new(Origin::of(head.uri));
            return (self.others).get(&self.id, &origin, || (self.make)(&Target::direct(&origin)));
        };
        let logical = placement.logical();
        // On HTTP/2, `:authority` must agree with `Host` (RFC 9113, section 8.3.1).
        let host = head.headers.get(HOST).and_then(|host| host.to_str().ok());
        let host =
            host.and_then(|host| Origin::parse(&format!("{}://{host}", logical.scheme)).ok());
        let host = host.filter(|host| !self.trusts_uri || placement.address().is_reached_by(host));
        let origin = host.map_or_else(|| logical.clone(), Arc::new);
        request.set_origin(&origin);
        if placement.has_added_host {
            // The URI has the name now, and the client knows whether its protocol wants the header.
            request.headers_mut().remove(HOST);
        }
        placement.clients().get(&self.id, &origin, || {
            (self.make)(&Target {
                address: placement.address().clone(),
                logical: logical.clone(),
                origin: origin.clone(),
                is_fallback: placement.is_fallback(),
                is_endpoint: true,
            })
        })
    }
}

impl Target {
    /// Where to connect, such as `https://10.0.0.7:8443`.
    pub fn address(&self) -> Uri {
        self.address.to_uri()
    }

    /// The host for which the certificate must be valid. For an endpoint that is an IP address, that is
    /// the name of the set, if it has one.
    pub fn server_name(&self) -> &str {
        self.logical.bare_host()
    }

    /// Whether it is a [fallback](crate::Endpoints::fallback), which may need other credentials.
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }

    /// Makes a `connector`, such as hyper-util's `HttpConnector`, connect to this target's address.
    pub fn dial<C>(&self, connector: C) -> Dial<C> {
        Dial {
            connector,
            address: self.address(),
        }
    }

    /// The name in the URI of each request, and the address that it stands for, if the endpoint is one.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn name_and_address(&self) -> Option<(&str, std::net::SocketAddr)> {
        let ip = self.address.ip().filter(|_| self.origin.ip().is_none())?;
        Some((self.origin.bare_host(), (ip, self.address.port()).into()))
    }

    fn direct(origin: &Arc<Origin>) -> Self {
        Self {
            address: origin.clone(),
            logical: origin.clone(),
            origin: origin.clone(),
            is_fallback: false,
            is_endpoint: false,
        }
    }
}

impl<C: Service<Uri>> Service<Uri> for Dial<C> {
    type Response = C::Response;
    type Error = C::Error;
    type Future = C::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), C::Error>> {
        self.connector.poll_ready(cx)
    }

    fn call(&mut self, _: Uri) -> C::Future {
        self.connector.call(self.address.clone())
    }
}

impl<S, E, Req> Service<Req> for PerEndpoint<S, E>
where
    S: Service<Req, Error = E> + Clone + Send + 'static,
    Req: Outgoing,
{
    type Response = S::Response;
    type Error = E;
    type Future = PerEndpointFuture<S, E, Req, S::Future>;

    /// Always ready. The wait for a client's readiness is part of its attempt.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), E>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Req) -> Self::Future {
        let placement = request.extensions_mut().and_then(|all| all.remove());
        let client = self.client_for(&mut request, placement);
        PerEndpointFuture {
            unsent: Some(client.map(|client| (client, request))),
            sent: None,
        }
    }
}

pin_project! {
    /// The future of [`PerEndpoint`].
    #[must_use = "futures do nothing unless polled"]
    pub struct PerEndpointFuture<S, E, Req, F> {
        unsent: Option<Result<(S, Req), E>>,
        #[pin]
        sent: Option<F>,
    }
}

impl<S, E, Req, F> Future for PerEndpointFuture<S, E, Req, F>
where
    S: Service<Req, Error = E, Future = F>,
    F: Future<Output = Result<S::Response, E>>,
{
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        if let Some(Ok((client, _))) = this.unsent {
            ready!(client.poll_ready(cx))?;
        }
        if let Some((mut client, request)) = this.unsent.take().transpose()? {
            this.sent.set(Some(client.call(request)));
        }
        this.sent
            .as_pin_mut()
            .map_or(Poll::Pending, |sent| sent.poll(cx))
    }
}

impl<S, E> Clone for PerEndpoint<S, E> {
    fn clone(&self) -> Self {
        Self {
            make: self.make.clone(),
            id: self.id.clone(),
            others: self.others.clone(),
            trusts_uri: self.trusts_uri,
        }
    }
}

opaque_debug!(PerEndpoint<S, E>);

opaque_debug!(PerEndpointFuture<S, E, Req, F>);
