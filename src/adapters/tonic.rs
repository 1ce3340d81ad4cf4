//! tonic's body and channels, and the report on its responses and statuses.

use std::error::Error as StdError;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint, Error};

use crate::body::{BodySource, RetryBody};
use crate::service::PerEndpoint;
use crate::types::{FindReport, Report};

/// A `Channel` for each endpoint. It connects to the endpoint's address, and checks the certificate
/// against the service's name.
///
/// `configure` gets an `Endpoint` for that name with a connect timeout of 5 s, and adds your settings,
/// such as `tls_config`. Pass `Ok` if you have none. A `local_address` is not used.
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
        Ok(endpoint.connect_with_connector_lazy(target.dial(tcp)))
    })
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
