//! Reads and writes the headers of gRPC.

pub(crate) mod code;
pub(crate) mod retry_info;
pub(crate) mod timeout;
