//! The layer under real clients and against real servers, through a relay that misbehaves.
//!
//! `cargo test` here needs `etcd`, `kube-apiserver`, `minio` and `openssl` on the path.

#![cfg(test)]

mod clients;
mod github;
mod kubernetes;
mod process;
mod relay;
mod s3;
