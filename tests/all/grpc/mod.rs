//! gRPC, between a real tonic client and server.

mod config;
mod deadlines;
mod etcd;
mod fixture;
mod grpcio;
mod hedging;
mod methods;
mod replicas;
mod retries;
mod statuses;
mod transport;
