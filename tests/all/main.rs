//! The integration tests, in one binary because each binary costs a link.

mod budget;
mod buffer;
mod clients;
mod commands;
mod composition;
mod contract;
mod cost;
mod faults;
mod gate;
mod grpc;
mod hedging;
mod nginx;
mod pause;
mod promises;
mod replay;
mod resume;
mod run;
mod support;
mod timing;
mod uploads;
mod visibility;
