//! What the request types of both versions of reqwest have in common.

/// The methods that build a request. Each type of request has `map` for the changes.
#[cfg(not(target_os = "unknown"))]
macro_rules! request_methods {
    () => {
        portable_request_methods!();

        /// Sets the version of HTTP.
        pub fn version(self, version: http::Version) -> Self {
            self.map(|it| it.with_head(|builder| builder.version(version)))
        }

        /// Sends the file at `path` as the body, as [`ReplayBody::file`](crate::ReplayBody::file) does.
        pub fn file(self, path: impl Into<std::path::PathBuf>) -> Self {
            self.map(|it| it.with_source(Source::File(path.into())))
        }

        /// Sets a body that each attempt reads afresh, such as [`ReplayBody::file`](crate::ReplayBody::file).
        pub fn replay_body(self, body: crate::body::ReplayBody) -> Self {
            self.map(|it| it.with_source(Source::Replay(body)))
        }

        /// Makes each attempt wait for the response body, as this `layer` says.
        pub fn buffer(self, layer: crate::layers::BufferResponseLayer) -> Self {
            self.map(|it| it.with_layer(|pipeline| pipeline.buffer = Some(layer)))
        }

        /// Continues the download or the event stream if its body breaks, as this `layer` says.
        pub fn resume(self, layer: crate::layers::ResumeLayer) -> Self {
            self.map(|it| it.with_layer(|pipeline| pipeline.resume = Some(layer)))
        }

        /// Looks the request up if it fails in doubt.
        pub fn reconcile(self, layer: &crate::layers::ReconcileLayer<reqwest::Response>) -> Self {
            self.map(|it| it.with_layer(|pipeline| pipeline.reconcile = Some(layer.clone())))
        }
    };
}

/// Those of them that a browser has too.
macro_rules! portable_request_methods {
    () => {
        /// Adds a header.
        pub fn header<K, V>(self, name: K, value: V) -> Self
        where
            http::HeaderName: TryFrom<K, Error: Into<http::Error>>,
            http::HeaderValue: TryFrom<V, Error: Into<http::Error>>,
        {
            self.map(|it| it.with_head(|builder| builder.header(name, value)))
        }

        /// Adds these headers, in place of any with the same names.
        pub fn headers(self, headers: http::HeaderMap) -> Self {
            self.map(|it| it.with_head(|builder| builder.headers(headers)))
        }

        /// Adds HTTP basic authentication.
        pub fn basic_auth<U: std::fmt::Display, P: std::fmt::Display>(
            self,
            user: U,
            password: Option<P>,
        ) -> Self {
            self.map(|it| it.with_head(|builder| builder.basic_auth(user, password)))
        }

        /// Adds a fixed bearer token.
        pub fn bearer_auth<T: std::fmt::Display>(self, token: T) -> Self {
            self.map(|it| it.with_head(|builder| builder.bearer_auth(token)))
        }

        /// Appends to the URL's query.
        pub fn query<T: serde::Serialize + ?Sized>(self, query: &T) -> Self {
            self.map(|it| it.with_head(|builder| builder.query(query)))
        }

        /// Limits each attempt, until the end of its response body. For the whole call, give
        /// [`overrides`](Self::overrides) a total timeout.
        pub fn timeout(self, timeout: std::time::Duration) -> Self {
            self.map(|it| it.with_head(|builder| builder.timeout(timeout)))
        }

        /// Sets the body. A stream is recorded for a retry, up to the policy's `replay_limit`.
        pub fn body(self, body: impl Into<reqwest::Body>) -> Self {
            self.map(|it| it.with_body(|builder| builder.body(body)))
        }

        /// Sets a body of JSON.
        pub fn json<T: serde::Serialize + ?Sized>(self, json: &T) -> Self {
            self.map(|it| it.with_body(|builder| builder.json(json)))
        }

        /// Sets a URL-encoded form as the body.
        pub fn form<T: serde::Serialize + ?Sized>(self, form: &T) -> Self {
            self.map(|it| it.with_body(|builder| builder.form(form)))
        }

        /// Sets a multipart form as the body. It is recorded like any stream, and the manual has a
        /// [recipe](crate::manual::bodies#a-large-multipart-form) for a larger one.
        pub fn multipart(self, form: reqwest::multipart::Form) -> Self {
            self.map(|it| it.with_body(|builder| builder.multipart(form)))
        }

        /// Changes some settings of the policy for this request.
        pub fn overrides(self, overrides: crate::policy::Overrides) -> Self {
            self.extension(overrides)
        }

        /// Says whether this request may be repeated.
        pub fn idempotency(self, idempotency: crate::types::Idempotency) -> Self {
            self.extension(idempotency)
        }

        /// Adds any other extension, such as a [`Deadline`](crate::Deadline).
        pub fn extension(self, value: impl Clone + Send + Sync + 'static) -> Self {
            self.map(|it| it.with_extension(value))
        }

        /// Gives each attempt the layer's token.
        pub fn bearer(self, layer: &crate::layers::BearerLayer) -> Self {
            self.map(|it| it.with_layer(|pipeline| pipeline.bearer = Some(layer.clone())))
        }
    };
}

/// The methods of a client that start a request, each through its `request`.
macro_rules! method_shortcuts {
    () => {
        method_shortcuts!(get GET, head HEAD, post POST, put PUT, patch PATCH, delete DELETE);
    };
    ($($name:ident $method:ident),+) => {$(
        #[doc = concat!("Starts a ", stringify!($method), " request.")]
        pub fn $name(&self, url: impl reqwest::IntoUrl) -> RetryRequest {
            self.request(http::Method::$method, url)
        }
    )+};
}
