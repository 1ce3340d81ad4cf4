//! Calls over reqwest in which the retry layer meets something else: a lookup, a redirect, a side
//! call, a fallback, or a response that nobody reads.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;

use rand::RngExt;
use reqwest::{Client, Request, Response};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::reqwest_0_13::{RequestBuilderExt, build};
use tower_safe_retry::{
    Endpoints, Error, Lookup, Outcome, Pacing, Policy, ReconcileLayer, Report, RequestHead,
    SafeRetry, SafeRetryLayer,
};

use crate::hosts::HOSTS;
use crate::ledger::{Breach, Ledger};
use crate::server::{ATTEMPT, CHUNKED, CREDENTIAL, REDIRECT, UNIQUE};

type Sender = BoxCloneSyncService<Request, Response, reqwest::Error>;

pub struct Stories {
    policy: Policy,
    own: Client,
    /// It follows redirects, so the layer must not trust its errors.
    other: Client,
    retry: SafeRetryLayer,
    relay: SocketAddr,
    closed: String,
    ledger: Arc<Ledger>,
}

impl Stories {
    pub fn new(
        policy: Policy,
        relay: SocketAddr,
        closed: String,
        ledger: Arc<Ledger>,
    ) -> Result<Self, BoxError> {
        let (own, retry) = build(Client::builder().no_proxy(), policy.clone())?;
        let other = Client::builder()
            .no_proxy()
            .retry(reqwest::retry::never())
            .build()?;
        Ok(Self {
            policy,
            own,
            other,
            retry,
            relay,
            closed,
            ledger,
        })
    }

    /// Makes call `id`, and returns its report if it has one.
    pub async fn call(&self, id: usize) -> Option<Report> {
        let url = format!("http://{}/{id}", self.relay);
        let post = self.own.post(&url).body(self.ledger.payload(id));
        let (name, result) = match self.ledger.dice(("story", id)).random_range(0..60) {
            0..15 => ("cancelled", self.reconcile(id, post, true).await),
            15..30 => (
                "unique",
                self.reconcile(id, post.header(UNIQUE, 1), false).await,
            ),
            30..38 => ("redirect", self.redirect(id, post).await),
            38..48 => ("side call", self.side_call(id, post).await),
            48..59 => ("fallback", self.fallback(id, post).await),
            _ => ("unread", self.unread(id, url).await),
        };
        self.ledger.count(format!("story {name}"));
        Report::of(&result).cloned()
    }

    /// The server either `cancels` the sends so far, or applies at most one of them.
    async fn reconcile(
        &self,
        id: usize,
        post: reqwest::RequestBuilder,
        cancels: bool,
    ) -> Result<Response, Error> {
        let ledger = self.ledger.clone();
        let look_up = move |_: &RequestHead, _: &Report| {
            if cancels {
                ledger.cancel(id);
            }
            ready(Ok::<_, BoxError>(match ledger.is_applied(id) {
                true => Lookup::Applied(http::Response::new("").into()),
                false if cancels => Lookup::Cancelled,
                false => Lookup::NotApplied,
            }))
        };
        let retry = self.retry.layer(self.sender(&self.own, id));
        ReconcileLayer::new(self.policy.clone(), look_up)
            .layer(retry)
            .oneshot(post.build().unwrap())
            .await
    }

    /// After its work, the server sends the client on to a port that is closed.
    async fn redirect(&self, id: usize, post: reqwest::RequestBuilder) -> Result<Response, Error> {
        let post = post.header(REDIRECT, &self.closed).build().unwrap();
        self.retry
            .layer(self.sender(&self.other, id))
            .oneshot(post)
            .await
    }

    /// The charge is followed by a record with the same path, at a port that is closed.
    async fn side_call(&self, id: usize, post: reqwest::RequestBuilder) -> Result<Response, Error> {
        let charge_and_audit = service_fn(|charge| {
            let charging = self.sender(&self.own, id).call(charge);
            let audit = self
                .own
                .post(format!("{}{id}", self.closed))
                .with_retry(&self.retry);
            async move {
                let response = charging.await?;
                if response.status().is_success() {
                    audit.send().await?;
                }
                Ok::<_, BoxError>(response)
            }
        });
        let mut retry = SafeRetry::new(charge_and_audit, self.policy.clone().retry_unsent(true));
        // A function is always ready.
        retry.call(post.build().unwrap()).await
    }

    /// The credentials name the host that they are for. A 429 moves the call to the other one.
    async fn fallback(&self, id: usize, post: reqwest::RequestBuilder) -> Result<Response, Error> {
        let [primary, fallback] =
            [0, 1].map(|it| [format!("http://{}:{}", HOSTS[it], self.relay.port())]);
        let endpoints = Endpoints::new(primary)
            .and_then(|it| it.fallback(fallback))
            .unwrap();
        let policy = self
            .policy
            .clone()
            .not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]);
        let mut post = post
            .header(CREDENTIAL, HOSTS[0].to_string())
            .build()
            .unwrap();
        post.url_mut()
            .set_query(Some(&format!("access_token={}", HOSTS[0])));
        SafeRetry::new(self.sender(&self.own, id), policy.endpoints(endpoints))
            .oneshot(post)
            .await
    }

    /// The second of two reads must get the only place, although the first answer is kept unread.
    async fn unread(&self, id: usize, url: String) -> Result<Response, Error> {
        let pacing = Pacing::new().max_in_flight(1);
        let client = SafeRetry::new(
            self.sender(&self.own, id),
            self.policy.clone().pacing(pacing),
        );
        let get = || self.own.get(&url).header(CHUNKED, 1).build().unwrap();
        let first = client.clone().oneshot(get()).await?;
        tokio::time::sleep(std::time::Duration::from_millis(1_200)).await;
        let second = client.oneshot(get()).await;
        if Report::of(&second)
            .is_some_and(|it| it.outcome() == Outcome::Deferred && it.attempts() == 0)
        {
            self.ledger.breach(Breach::HeldByUnreadBody);
        }
        Ok(first)
    }

    /// Numbers the sends of call `id`, so that a lookup can cancel them.
    fn sender(&self, client: &Client, id: usize) -> Sender {
        let ledger = self.ledger.clone();
        let number = move |mut request: Request| {
            request
                .headers_mut()
                .insert(ATTEMPT, ledger.next_send(id).into());
            request
        };
        Sender::new(client.clone().map_request(number))
    }
}
