//! The client: a config file, a token, a lookup for payments in doubt, metrics, spans and shutdown.

use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt};
use tower_safe_retry::{
    BearerLayer, Error, Lookup, Policy, PreviouslySent, ReconcileLayer, Report,
};
use tower_safe_retry::{RequestHead, SafeRetry};

use crate::{journal::Journal, ledger::log_in};

pub type Payments = BoxCloneSyncService<Request<String>, Response<Incoming>, Error>;

pub fn connect(policy: Policy, for_lookups: Policy, journal: Arc<Journal>) -> Payments {
    let signed = ServiceBuilder::new()
        .layer(BearerLayer::new("http://ledger", log_in))
        .map_request(move |request| journal.number(request))
        .service(Client::builder(TokioExecutor::new()).build_http());
    let lookups = SafeRetry::new(signed.clone(), for_lookups);
    let look_up = move |head: &RequestHead, _: &Report| {
        let cancel = Request::put(format!("http://ledger{}/cancel", head.path()));
        let (lookups, cancel) = (lookups.clone(), cancel.body(String::new()));
        async move {
            let response = lookups.oneshot(cancel?).await?;
            Ok::<_, BoxError>(match response.status().as_u16() {
                200 => Lookup::Applied(response),
                // Every send with a lower number is refused for good.
                410 => Lookup::Cancelled,
                // A send is too far along to be cancelled, but no order is charged twice.
                404 => Lookup::NotApplied,
                _ => Lookup::Unknown,
            })
        }
    };
    let reconcile = ReconcileLayer::new(policy.clone(), look_up);
    Payments::new(reconcile.layer(SafeRetry::new(signed, policy)))
}

pub async fn pay(payments: Payments, journal: &Journal, order: u32) -> Result<&str, BoxError> {
    let mut request = Request::post(format!("http://ledger/payments/{order}"));
    if journal.begin(order)? {
        request = request.extension(PreviouslySent);
    }
    let result = payments.oneshot(request.body("amount=10".into())?).await;
    let end = match (&result, Report::of(&result)) {
        (Ok(response), _) if response.status().is_success() => "paid",
        (_, Some(report)) if !report.may_have_applied() => "not sent",
        // It stays open in the journal, so the next run looks it up.
        _ => return Ok("in doubt"),
    };
    Ok(journal.end(order).map(|()| end)?)
}
