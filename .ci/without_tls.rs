//! Fails if tonic's `per_endpoint` reaches an `https` endpoint when tonic was built without TLS.
//! The crate's own tests cannot check that, since other tests need tonic's TLS.

use std::net::TcpListener;
use std::time::Duration;

use tower::ServiceExt;
use tower_safe_retry::tonic_0_14::per_endpoint;
use tower_safe_retry::{Endpoints, ErrorKind, Outcome, Policy, SafeRetry};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), tower::BoxError> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    server.set_nonblocking(true)?;
    for (scheme, is_refused) in [("https", true), ("http", false)] {
        let endpoints = Endpoints::new([format!("{scheme}://{}", server.local_addr()?)])?;
        let policy = Policy::new()
            .endpoints(endpoints)
            .total_timeout(Duration::from_secs(2));
        let request =
            http::Request::post("/shop.Orders/Create").header("content-type", "application/grpc");
        let call = SafeRetry::new(per_endpoint(Ok), policy)
            .oneshot(request.body(tonic::body::Body::empty())?);
        let error = call.await.expect_err("the server never answers");
        assert_eq!(server.accept().is_err(), is_refused, "{scheme}");
        if is_refused {
            let report = error.report();
            assert_eq!(
                (error.kind(), report.outcome()),
                (Some(ErrorKind::Tls), Outcome::PermanentFailure)
            );
            assert!(!report.may_have_applied());
        }
    }
    println!("https is refused");
    Ok(())
}
