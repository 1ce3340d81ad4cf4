//! What a client in a cluster needs: discovery, a client for each endpoint, deadlines and visible state.

mod deadlines;
mod deploy;
mod discovery;
mod per_endpoint;
mod pod;
mod pool;
mod state;
