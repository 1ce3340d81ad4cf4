//! gRPC, between a real tonic client and server.

mod config;
mod deadlines;
mod fixture;
mod grpcio;
mod hedging;
mod replicas;
mod retries;
mod transport;
