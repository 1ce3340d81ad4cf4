//! The layers that a request of reqwest's passes, from the outermost: resuming, redirects, reconciling,
//! retries, the buffer, the token, the user's hook, and one of reqwest's clients.
//!
//! No `async fn` here takes a request, since its future would hold several copies of that large value.

use std::future;
use std::pin::Pin;
use std::sync::Arc;

use http::{Extensions, Method};
use tower::{BoxError, Layer, Service, service_fn};

use super::buffer::buffered;
use super::defaults::Defaults;
use super::dial::{Dialer, Peer};
use super::extended::{ExtendedRequest, Saved};
use super::redirect::Redirects;
use super::reqwest::{self, Client, Request, Response};
use crate::call::OuterAttempt;
use crate::layers::{
    BearerLayer, BufferPlan, BufferResponseLayer, PerEndpoint, ReconcileLayer, ResumeLayer,
    SafeRetryLayer, is_read_to_end,
};
use crate::message::Outgoing;
use crate::rt::Instant;
use crate::shared::Placement;
use crate::types::{Attempt, Error, NotSent};

/// Boxed, since the compiler cannot prove these layers to be `Send` inside an `async fn`.
pub(super) type Boxed<T, E> = Pin<Box<dyn Future<Output = Result<T, E>> + Send>>;
pub(super) type BeforeAttempt = dyn Fn(Request) -> Boxed<Request, BoxError> + Send + Sync;

#[derive(Clone)]
pub(super) struct Pipeline {
    /// Present if a `Client` has made it.
    pub(super) defaults: Option<Arc<Defaults>>,
    pub(super) resume: Option<ResumeLayer>,
    /// Without `resume`, whether a download is resumed as the retry layer's policy says.
    pub(super) resumes_downloads: bool,
    pub(super) redirects: Option<Redirects>,
    pub(super) reconcile: Option<ReconcileLayer<Response>>,
    pub(super) retry: SafeRetryLayer,
    pub(super) buffer: Option<BufferResponseLayer>,
    pub(super) bearer: Option<BearerLayer>,
    pub(super) before_attempt: Option<Arc<BeforeAttempt>>,
    /// Absent until the request is sent, where it is that of a builder.
    pub(super) clients: Option<Clients>,
}

#[derive(Clone)]
pub(super) enum Clients {
    One(Client),
    PerEndpoint(PerEndpoint<Client, reqwest::Error>),
    Own(Arc<Dialer>),
}

/// The client of one attempt.
enum Sender {
    Plain(Client),
    Own(Arc<Peer>),
}

impl Pipeline {
    /// One that has nothing but retries.
    pub(super) fn new(retry: SafeRetryLayer, clients: Option<Clients>) -> Self {
        Self {
            defaults: None,
            resume: None,
            resumes_downloads: false,
            redirects: None,
            reconcile: None,
            retry,
            buffer: None,
            bearer: None,
            before_attempt: None,
            clients,
        }
    }

    pub(super) fn send(
        self: Arc<Self>,
        mut request: ExtendedRequest,
    ) -> impl Future<Output = Result<Response, Error>> {
        let mut plan = None;
        if let Some(resume) = &self.resume {
            let planned = resume.plan(request, &self.clone().rest());
            (request, plan) = (planned.0, Some(Box::new(planned.1)));
        }
        let saved = (self.redirects.is_some() || self.resumes_downloads).then(|| request.save());
        let sending = self.hop(request, true);
        async move {
            let mut response = sending.await?;
            if let Some(saved) = &saved {
                if response.status().is_redirection() {
                    response = Box::pin(self.follow(saved, response)).await?;
                }
                // Most answers are whole by now, so a download is planned only for those that are not.
                let is_download =
                    saved.head.method() == Some(&Method::GET) && self.resumes_downloads;
                if plan.is_none() && is_download && !is_read_to_end(&response) {
                    let resume = || ResumeLayer::new(self.retry.policy());
                    let planned = saved
                        .request(true)
                        .map(|it| resume().plan(it, &self.clone().rest()).1);
                    plan = planned
                        .filter(|plan| plan.has_range(&response))
                        .map(Box::new);
                }
            }
            match plan {
                Some(plan) => Ok(plan.apply(response)),
                None => Ok(response),
            }
        }
    }

    /// Asks the first URL for the rest of a download, which may then lead to a fresh signed link.
    fn rest(
        self: Arc<Self>,
    ) -> impl Service<
        ExtendedRequest,
        Response = Response,
        Error = Error,
        Future = Boxed<Response, Error>,
    > + Clone
    + Send
    + 'static {
        service_fn(
            move |mut request: ExtendedRequest| -> Boxed<Response, Error> {
                let (pipeline, saved) = (self.clone(), request.save());
                let sending = self.hop(request, true);
                Box::pin(async move { pipeline.follow(&saved, sending.await?).await })
            },
        )
    }

    async fn follow(
        self: &Arc<Self>,
        saved: &Saved,
        response: Response,
    ) -> Result<Response, Error> {
        let Some(redirects) = self.redirects else {
            return Ok(response);
        };
        let send = |request, is_home| self.hop(request, is_home);
        redirects
            .follow(saved, response, self.retry.policy(), send)
            .await
    }

    /// One call of the retry layer. It `is_home` unless a redirect has led to another origin.
    fn hop(self: &Arc<Self>, request: ExtendedRequest, is_home: bool) -> Boxed<Response, Error> {
        let pipeline = self.clone();
        let mut attempt = service_fn(move |request| pipeline.attempt(request, is_home));
        match self.reconcile.clone() {
            None => Box::pin(self.retry.call_ready(&mut attempt, request)),
            Some(reconcile) => {
                let retry = self.retry.clone();
                let call = service_fn(move |request| retry.call_ready(&mut attempt, request));
                Box::pin(reconcile.send(call, request))
            }
        }
    }

    fn attempt(
        self: &Arc<Self>,
        mut request: ExtendedRequest,
        is_home: bool,
    ) -> Boxed<Response, BoxError> {
        let plan = self.buffer.map(|it| BufferPlan::new(it, &request.head()));
        let Some(bearer) = &self.bearer else {
            return self.transmit(request, is_home, plan);
        };
        let pipeline = self.clone();
        let transmit = service_fn(move |request| pipeline.transmit(request, is_home, None));
        let sending = bearer.layer(transmit).call(request);
        Box::pin(async { Ok(buffered(plan, sending.await?)) })
    }

    /// Sends one request. The hook comes after the choice of a client, so that it sees the URL that is sent.
    fn transmit(
        self: &Arc<Self>,
        mut request: ExtendedRequest,
        is_home: bool,
        plan: Option<BufferPlan>,
    ) -> Boxed<Response, BoxError> {
        let now = Instant::now();
        let mut sender = match self.sender(&mut request, now) {
            Ok(sender) => sender,
            Err(error) => return Box::pin(future::ready(Err(error))),
        };
        let (request, extensions) = request.into_parts();
        let Some(hook) = self.before_attempt.clone().filter(|_| is_home) else {
            return self.execute(sender, request, extensions, plan, now);
        };
        let pipeline = self.clone();
        Box::pin(async move {
            let before = request.url().clone();
            let changed = OuterAttempt::holding(hook(request)).await;
            let (mut request, now) = (changed.map_err(NotSent::wrap)?, Instant::now());
            if *request.url() != before && pipeline.redirects.is_some() {
                OuterAttempt::note_new_url();
            }
            if request.url().origin() != before.origin() {
                sender = pipeline.sender(&mut request, now)?;
            }
            (pipeline.execute(sender, request, extensions, plan, now)).await
        })
    }

    fn execute(
        &self,
        sender: Sender,
        request: Request,
        mut extensions: Extensions,
        plan: Option<BufferPlan>,
        now: Instant,
    ) -> Boxed<Response, BoxError> {
        let (client, watch) = match sender {
            Sender::Plain(client) => (client, None),
            Sender::Own(peer) => {
                let (client, watch) = peer.start(extensions.get::<Attempt>().is_some(), now);
                (client, Some(watch))
            }
        };
        let (sending, follows_redirects) = (client.execute(request), self.redirects.is_some());
        Box::pin(async move {
            let result = sending.await;
            if let Some(watch) = watch {
                watch.end(&result);
            }
            // A client that leaves the redirects to us has sent this request and no other.
            if result.is_err() && follows_redirects {
                OuterAttempt::note_own_client();
            }
            let mut response = result?;
            if response.status().is_redirection()
                && let Some(placement) = extensions.remove::<Placement>()
            {
                response.extensions_mut().insert(placement);
            }
            Ok(buffered(plan, response))
        })
    }

    fn sender(&self, request: &mut impl Outgoing, now: Instant) -> Result<Sender, BoxError> {
        Ok(
            match self.clients.as_ref().ok_or("the request has no client")? {
                Clients::One(client) => Sender::Plain(client.clone()),
                Clients::PerEndpoint(clients) => Sender::Plain(clients.client_for(request, None)?),
                Clients::Own(dialer) => Sender::Own(dialer.peer(request, now)?),
            },
        )
    }
}
