//! The serialized form of a report. Users store it, so a field may be added but never changed.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::{AttemptRecord, Outcome, Report};

/// Times are in seconds. The idempotency key is left out, so that a report can be logged.
impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let retry_after = self.retry_after().map(|wait| wait.as_secs_f64());
        let mut fields = serializer.serialize_struct("Report", 8)?;
        fields.serialize_field("outcome", &self.outcome)?;
        fields.serialize_field("attempts", &self.attempts)?;
        fields.serialize_field("may_have_applied", &self.may_have_applied())?;
        fields.serialize_field("is_reconciled", &self.is_reconciled)?;
        fields.serialize_field("retry_after_seconds", &retry_after)?;
        fields.serialize_field("elapsed_seconds", &self.elapsed.as_secs_f64())?;
        fields.serialize_field("queued_seconds", &self.queued.as_secs_f64())?;
        fields.serialize_field("history", self.history())?;
        fields.end()
    }
}

impl Serialize for AttemptRecord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("AttemptRecord", 8)?;
        fields.serialize_field("number", &self.number)?;
        fields.serialize_field("is_hedge", &self.is_hedge)?;
        fields.serialize_field("endpoint", &self.endpoint())?;
        fields.serialize_field("status", &self.status.map(|status| status.as_u16()))?;
        fields.serialize_field("grpc_code", &self.grpc_code)?;
        fields.serialize_field("error", &self.error.map(|kind| kind.as_str()))?;
        fields.serialize_field("elapsed_seconds", &self.elapsed.as_secs_f64())?;
        fields.serialize_field("wait_seconds", &self.wait.map(|wait| wait.as_secs_f64()))?;
        fields.end()
    }
}

impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}
