//! tower's rule that only the instance which was polled ready may be called.

use std::future::poll_fn;
use std::mem;

use tower::{BoxError, Service};

/// Takes `service` with any permit that it holds, and leaves a clone.
pub(super) fn take_ready<S: Clone>(service: &mut S) -> S {
    mem::replace(service, service.clone())
}

pub(crate) async fn until_ready<S, Req>(service: &mut S) -> Result<(), BoxError>
where
    S: Service<Req, Error: Into<BoxError>>,
{
    poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await
}

/// Calls `service`, after a wait for its readiness unless it `is_ready`.
pub(super) async fn call_when_ready<S, Req>(
    service: &mut S,
    is_ready: bool,
    request: Req,
) -> Result<S::Response, BoxError>
where
    S: Service<Req, Error: Into<BoxError>>,
{
    if !is_ready {
        until_ready(service).await?;
    }
    service.call(request).await.map_err(Into::into)
}
