//! The mock of `test_util` behind a reqwest client.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tower::layer::layer_fn;
use tower::{BoxError, ServiceExt, service_fn};

use super::configure::build_own;
use super::reqwest::{Body, Client, Proxy};
use crate::adapters::mock::Mock;

/// A client whose requests for any `http://` URL go to `mock`, over a socket on loopback.
///
/// Give it to your code in place of a real one. It has the settings of
/// [`configure`](super::configure::configure). A step that fails closes the connection, and a refused
/// request is recorded without its head.
///
/// Sockets do not work with paused time. For that, use the mock as the last middleware.
///
/// # Errors
///
/// If there is no runtime, or no socket can be opened.
pub fn mock_client(mock: &Mock<Body>) -> Result<Client, BoxError> {
    let runtime = tokio::runtime::Handle::try_current()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let proxy = Proxy::all(format!("http://{}", listener.local_addr()?))?;
    // The client owns the server, which ends with it.
    let mut server = JoinSet::new();
    server.spawn_on(serve(listener, mock.clone()), &runtime);
    let shared = Arc::new((mock.clone(), server));
    let refusing = layer_fn(move |connector| {
        let shared = shared.clone();
        service_fn(move |target| {
            let refusal = shared.0.refuse_if_due();
            let connecting = ServiceExt::oneshot(Clone::clone(&connector), target);
            async move { refusal.and(Ok(connecting))?.await }
        })
    });
    let builder = Client::builder().pool_max_idle_per_host(0);
    Ok(build_own(builder.proxy(proxy).connector_layer(refusing))?)
}

async fn serve(listener: TcpListener, mock: Mock<Body>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (stream, mock) = (TokioIo::new(listener.accept().await?.0), mock.clone());
        let answer =
            move |request: http::Request<Incoming>| mock.clone().oneshot(request.map(Body::wrap));
        tokio::spawn(
            http1::Builder::new().serve_connection(stream, hyper::service::service_fn(answer)),
        );
    }
}
