//! The routes of a config.

use std::sync::Arc;

use http::Method;

use super::field::{Field, Result, Table, warn};
use super::path::{Prefix, climbs};
use super::schedule::ScheduleConfig;
use crate::policy::{Policy, RouteRule};
use crate::types::{Idempotency, RequestHead};

/// The methods of HTTP, of WebDAV and of caches. Any other word may be a misspelling, or mean "all".
const KNOWN_METHODS: [&str; 20] = [
    "CONNECT",
    "COPY",
    "DELETE",
    "GET",
    "HEAD",
    "LOCK",
    "MKCOL",
    "MOVE",
    "OPTIONS",
    "PATCH",
    "POST",
    "PROPFIND",
    "PROPPATCH",
    "PURGE",
    "PUT",
    "QUERY",
    "REPORT",
    "SEARCH",
    "TRACE",
    "UNLOCK",
];

#[derive(Clone)]
pub(super) struct RouteConfig {
    methods: Option<Vec<Method>>,
    path_prefix: Option<Prefix>,
    is_idempotent: Option<bool>,
    schedule: ScheduleConfig,
}

impl RouteConfig {
    pub(super) fn read(table: &mut Table) -> Result<Self> {
        let mut route = Self {
            methods: table.get("methods", Field::methods)?,
            path_prefix: table.get("path_prefix", path_prefix)?,
            is_idempotent: table.get("idempotent", Field::flag)?,
            schedule: ScheduleConfig::read(table)?,
        };
        table.refuse_unknown_keys()?;
        match (route.methods.as_deref(), &route.path_prefix) {
            (Some([]), _) => return Err(table.error("methods", "must not be empty")),
            (None, None) => {
                let rule = r#"or `methods` is needed; "/" matches every path"#;
                return Err(table.error("path_prefix", rule));
            }
            _ => {}
        }
        if route.is_idempotent == Some(false) {
            route.widen(table);
        }
        Ok(route)
    }

    /// A route that forbids retries and misses a request would let that request run twice.
    fn widen(&mut self, table: &Table) {
        let is_unknown = |method: &Method| !KNOWN_METHODS.contains(&method.as_str());
        if self.methods.iter().flatten().any(is_unknown) {
            self.methods = None;
            let remark = "has an unknown method, so the route forbids retries of every method";
            warn(table.error("methods", remark));
        }
        if let Some(Prefix::Exact(text)) = &self.path_prefix {
            let (prefix, is_exact) = Prefix::wide(text);
            self.path_prefix = Some(prefix);
            if !is_exact {
                let remark = "looks like a pattern, so the route forbids retries of every path \
                              that it might mean";
                warn(table.error("path_prefix", remark));
            }
        }
    }

    fn matches(&self, head: &RequestHead<'_>) -> bool {
        let (methods, prefix) = (self.methods.as_ref(), self.path_prefix.as_ref());
        methods.is_none_or(|methods| methods.contains(head.method))
            && prefix.is_none_or(|prefix| prefix.covers(head.path()))
    }
}

/// Replaces the routes of any earlier config. Those of [`Policy::route`] stay, and come first.
pub(super) fn replace(policy: Policy, routes: Vec<RouteConfig>) -> Policy {
    let rule = |route: RouteConfig| {
        let overrides = route.schedule.clone().overrides(&policy);
        let overrides = match route.is_idempotent {
            Some(true) => overrides.idempotency(Idempotency::Idempotent),
            Some(false) => overrides.idempotency(Idempotency::NotIdempotent),
            None => overrides,
        };
        RouteRule::new(Arc::new(move |head| route.matches(head)), overrides, true)
    };
    let rules: Vec<_> = routes.into_iter().map(rule).collect();
    policy.with(|settings| {
        settings.routes.retain(|route| !route.is_from_config);
        settings.routes.extend(rules);
    })
}

fn path_prefix(field: Field) -> Result<Prefix> {
    let prefix = field.text()?;
    let is_foreign = |c: char| c.is_whitespace() || "?#*{}".contains(c);
    if !prefix.starts_with('/') || prefix.contains(is_foreign) || climbs(prefix) {
        return Err(
            field.error("must start with a slash, and have no query, wildcard, space or `..`")
        );
    }
    field.string().map(Prefix::Exact)
}
