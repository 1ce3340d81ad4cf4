//! The client: a config file, keys, a token refresh, a fallback, metrics, spans and shutdown.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt, service_fn};
use tower_safe_retry::{Class, NotSent, Policy, Report, SafeRetry, Shutdown};

use crate::ledger::log_in;

pub type Payments = SafeRetry<BoxCloneSyncService<Request<String>, Response<Incoming>, BoxError>>;

pub fn connect(config: &str, shutdown: Shutdown) -> Result<Payments, BoxError> {
    let token = Arc::<Mutex<Option<HeaderValue>>>::default();
    let stale = token.clone();
    let policy = Policy::new().with_config(&toml::from_str(config)?);
    let policy = policy.shutdown(shutdown).classifier(move |result| {
        let is_refused = result.status()? == 401;
        stale.lock().unwrap().take_if(|_| is_refused);
        is_refused.then_some(Class::NotApplied)
    });
    let hyper = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(Duration::from_secs(5))
        .build_http();
    let signed = BoxCloneSyncService::new(service_fn(move |mut request: Request<String>| {
        let (token, hyper) = (token.clone(), hyper.clone());
        async move {
            let cached = token.lock().unwrap().clone();
            let current = match cached {
                Some(current) => current,
                None => log_in().await.map_err(NotSent::new)?,
            };
            *token.lock().unwrap() = Some(current.clone());
            request.headers_mut().insert("authorization", current);
            Ok(hyper.request(request).await?)
        }
    }));
    Ok(SafeRetry::new(signed, policy))
}

/// The key comes from the order, so a payment in doubt can be sent again even after a crash.
pub async fn pay(mut payments: Payments, order: u32) -> Result<&'static str, BoxError> {
    let request = Request::post("/payments").header("idempotency-key", format!("order-{order}"));
    let request = request.body(String::from("amount=10"))?;
    let result = payments.ready().await?.call(request).await;
    Ok(match (&result, Report::of(&result)) {
        (Ok(response), _) if response.status().is_success() => "paid",
        (_, Some(report)) if !report.may_have_applied() => "not sent",
        _ => "in doubt",
    })
}
