//! The layer under kube and under octocrab. The manual quotes the statements of both functions.

use octocrab::service::middleware::retry::RetryConfig;
use octocrab::{AuthState, Octocrab, OctocrabBuilder};
use std::sync::Arc;
use tower::{BoxError, service_fn};
use tower_safe_retry::FixedBodyLayer;

#[rustfmt::skip]
pub fn kube(mut config: kube::Config, retry: FixedBodyLayer) -> Result<kube::Client, BoxError> {
    config.default_retry = false;
    let client = kube::client::ClientBuilder::try_from(config)?.with_layer(&retry).build();
    Ok(client)
}

#[rustfmt::skip]
pub fn octocrab(base: &str, token: &str, retry: FixedBodyLayer) -> Result<Octocrab, BoxError> {
    let plain = Arc::new(Octocrab::builder().base_uri(base)?.personal_token(token).add_retry_config(RetryConfig::None).build()?);
    let send = service_fn(move |request| { let plain = plain.clone(); async move { plain.execute(request).await } });
    let client = OctocrabBuilder::new_empty().with_service(send).with_layer(&retry).with_auth(AuthState::None).build()?;
    Ok(client)
}

#[test]
fn the_manual_quotes_them() {
    let manual = include_str!("../../../docs/clients.md");
    let functions = include_str!("clients.rs").split("#[test]").next().unwrap();
    let statements = functions
        .lines()
        .filter(|line| line.starts_with("    ") && line.ends_with(';'));
    assert_eq!(
        statements
            .filter(|line| manual.contains(line.trim()))
            .count(),
        5
    );
}
