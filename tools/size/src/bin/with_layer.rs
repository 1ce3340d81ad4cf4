//! The same GET as `without_layer`, with the default policy.

use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::ServiceExt;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), tower::BoxError> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let client = tower::Layer::layer(&tower_safe_retry::SafeRetryLayer::default(), client);
    let url = std::env::args().nth(1).ok_or("give a URL")?;
    let request = http::Request::get(url).body(Full::<bytes::Bytes>::default())?;
    let response = client.oneshot(request).await?;
    println!("{:?}", response.collect().await?.to_bytes());
    Ok(())
}
