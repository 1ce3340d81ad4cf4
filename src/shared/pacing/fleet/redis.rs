//! Valkey or Redis as a fleet's store.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, panic};

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, IntoConnectionInfo, RedisError, RedisResult,
};
use tokio::sync::Mutex;

use super::store::Fleet;

/// A connection that is silent for this long is replaced.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a [`Fleet`] cannot be made. The message never has the URL, which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetError(&'static str);

struct Store {
    client: Client,
    /// It is dropped when a command fails, so that the next one connects afresh.
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Fleet {
    /// The fleet of this `name`, whose store is at a `url` such as `redis://cache:6379` or, with
    /// TLS and a password, `rediss://user:password@cache:6380/2`. It connects at the first call.
    ///
    /// TLS uses the system's roots, and the crypto provider that your program gives to rustls.
    ///
    /// # Errors
    ///
    /// If the URL cannot be read, the name is empty, or TLS has no provider.
    pub fn redis(url: impl AsRef<str>, name: impl AsRef<str>) -> Result<Self, FleetError> {
        let (url, name) = (url.as_ref().trim(), name.as_ref().trim());
        let bad_url = |_| {
            FleetError(
                "the store's URL must look like redis://host:6379 or rediss://user:password@host",
            )
        };
        let info = url.into_connection_info().map_err(bad_url)?;
        if name.is_empty() {
            return Err(FleetError("a fleet needs a name"));
        }
        // rustls has no other way to tell whether its features select a provider.
        #[allow(deprecated, reason = "the `redis` crate calls it")]
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. })
            && panic::catch_unwind(rustls::ClientConfig::builder).is_err()
        {
            return Err(FleetError(
                "TLS to the store needs rustls's `CryptoProvider::install_default`",
            ));
        }
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let store = Arc::new(Store {
            client: Client::open(info.set_redis_settings(settings)).map_err(bad_url)?,
            connection: Mutex::default(),
        });
        Ok(Self::new(url, name, move |script, key, arguments| {
            let (store, mut command) = (store.clone(), redis::cmd("EVAL"));
            command.arg(script).arg(1).arg(&*key).arg(arguments);
            async move { Ok(store.run(&command).await.map_err(describe)?) }
        }))
    }
}

impl Store {
    async fn run(&self, command: &Cmd) -> RedisResult<Vec<u64>> {
        // The store may have closed an idle connection. At worst, a command that runs twice loses some turns.
        match self.run_once(command).await {
            Err(error) if error.is_connection_dropped() && !error.is_connection_refusal() => {
                self.run_once(command).await
            }
            result => result,
        }
    }

    async fn run_once(&self, command: &Cmd) -> RedisResult<Vec<u64>> {
        let mut connection = self.connect().await?;
        let result = command.query_async(&mut connection).await;
        if result.is_err() {
            self.connection.lock().await.take();
        }
        result
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let mut kept = self.connection.lock().await;
        if let Some(connection) = &*kept {
            return Ok(connection.clone());
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        let connection = self
            .client
            .get_multiplexed_async_connection_with_config(&config)
            .await?;
        Ok(kept.insert(connection).clone())
    }
}

/// The store's own message may repeat a command's arguments, and so the password.
fn describe(error: RedisError) -> String {
    match error.is_io_error() {
        true => error.to_string(),
        false => error.code().unwrap_or(error.category()).to_owned(),
    }
}

impl fmt::Display for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for FleetError {}
