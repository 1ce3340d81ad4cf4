//! tonic's body and channels, and the report on its responses and statuses.

use std::error::Error as StdError;
use std::future::{Ready, ready};
use std::io;
use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_util::client::legacy::connect::HttpConnector;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint, Error};
use tower::{Service, service_fn};

use crate::body::{BodySource, RetryBody};
use crate::layers::PerEndpoint;
use crate::types::{FindReport, Report};

/// A `Channel` for each endpoint. It connects to the endpoint's address, and checks the certificate
/// against the service's name.
///
/// `configure` gets an `Endpoint` for that name with a connect timeout of 5 s, and adds your settings,
/// such as `tls_config`. Pass `Ok` if you have none. A `local_address` is not used.
///
/// Without one of tonic's TLS features, a call to an `https` endpoint fails unsent.
pub fn per_endpoint(
    configure: impl Fn(Endpoint) -> Result<Endpoint, Error> + Send + Sync + 'static,
) -> PerEndpoint<Channel, Error> {
    PerEndpoint::try_new(move |target| {
        let endpoint = Endpoint::from(target.logical.to_uri()).origin(target.origin.to_uri());
        let endpoint = configure(endpoint.connect_timeout(Duration::from_secs(5)))?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(endpoint.get_tcp_nodelay());
        tcp.set_keepalive(endpoint.get_tcp_keepalive());
        tcp.set_keepalive_interval(endpoint.get_tcp_keepalive_interval());
        tcp.set_keepalive_retries(endpoint.get_tcp_keepalive_retries());
        // Without TLS built in, tonic ignores the scheme and sends plain text.
        if target.logical.scheme == Scheme::HTTPS && !has_tls() {
            return Ok(endpoint.connect_with_connector_lazy(service_fn(refuse)));
        }
        Ok(endpoint.connect_with_connector_lazy(target.dial(tcp)))
    })
}

/// Whether tonic was built with TLS. Its features cannot be seen from here, but `tls_config` exists
/// only with them, and the compiler prefers a type's own method to that of a trait.
fn has_tls() -> bool {
    #[allow(dead_code, reason = "with TLS, tonic's own method takes its place")]
    trait WithoutTls: Sized {
        fn tls_config(self, _: ()) {}
    }

    impl WithoutTls for Endpoint {}

    fn returns_a_value<T>(_: fn(Endpoint) -> T) -> bool {
        size_of::<T>() > 0
    }

    #[allow(clippy::unit_arg, reason = "with TLS, the argument is a config")]
    returns_a_value(|endpoint| endpoint.tls_config(Default::default()))
}

/// A connector that fails as a TLS handshake does, for good.
fn refuse(_: Uri) -> Ready<io::Result<<HttpConnector as Service<Uri>>::Response>> {
    let reason = "an `https` endpoint needs one of tonic's TLS features, such as `tls-ring`";
    ready(Err(io::Error::new(io::ErrorKind::InvalidData, reason)))
}

impl RetryBody for Body {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, Self::new)
    }
}

impl FindReport for Status {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

impl<T> FindReport for tonic::Response<T> {
    fn find_report(&self) -> Option<&Report> {
        self.extensions().get()
    }
}
