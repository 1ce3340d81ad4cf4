//! The routes of a config.

use std::sync::Arc;

use http::Method;

use super::field::{Field, Result, Table};
use super::schedule::ScheduleConfig;
use crate::policy::{Policy, RouteRule};
use crate::types::{Hook, Idempotency, RequestHead};

#[derive(Clone)]
pub(super) struct RouteConfig {
    methods: Option<Vec<Method>>,
    path_prefix: Option<String>,
    is_idempotent: Option<bool>,
    schedule: ScheduleConfig,
}

impl RouteConfig {
    pub(super) fn read(table: &mut Table) -> Result<Self> {
        let route = Self {
            methods: table.get("methods", |field| field.list(Field::method))?,
            path_prefix: table.get("path_prefix", path_prefix)?,
            is_idempotent: table.get("idempotent", Field::flag)?,
            schedule: ScheduleConfig::read(table)?,
        };
        table.refuse_unknown_keys()?;
        match (route.methods.as_deref(), &route.path_prefix) {
            (Some([]), _) => Err(table.error("methods", "must not be empty")),
            (None, None) => Err(table.error(
                "path_prefix",
                r#"or `methods` is needed; "/" matches every path"#,
            )),
            _ => Ok(route),
        }
    }

    fn matches(&self, head: &RequestHead<'_>) -> bool {
        let covers = |prefix: &String| {
            let path = if head.path().is_empty() {
                "/"
            } else {
                head.path()
            };
            // Such a path may lead anywhere, so only a route that forbids retries takes it.
            if climbs(path) {
                return self.is_idempotent == Some(false);
            }
            let rest = path.strip_prefix(prefix);
            rest.is_some_and(|rest| {
                rest.is_empty() || rest.starts_with('/') || prefix.ends_with('/')
            })
        };
        self.methods
            .as_ref()
            .is_none_or(|methods| methods.contains(head.method))
            && self.path_prefix.as_ref().is_none_or(covers)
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
        RouteRule {
            matches: Hook(Arc::new(move |head| route.matches(head))),
            overrides,
            is_from_config: true,
        }
    };
    let rules: Vec<_> = routes.into_iter().map(rule).collect();
    policy.with(|settings| {
        settings.routes.retain(|route| !route.is_from_config);
        settings.routes.extend(rules);
    })
}

fn path_prefix(field: Field) -> Result<String> {
    let prefix = field.text()?;
    let is_foreign = |c: char| c.is_whitespace() || "?#*{}".contains(c);
    if !prefix.starts_with('/') || prefix.contains(is_foreign) || climbs(prefix) {
        return Err(
            field.error("must start with a slash, and have no query, wildcard, space or `..`")
        );
    }
    field.string()
}

/// Whether some server would find a `..` segment in `path`.
fn climbs(path: &str) -> bool {
    if !path.contains("..") && !path.contains('%') {
        return false;
    }
    // `%25` comes first, for proxies that decode a path before the server does.
    let escapes = [
        ("%25", "%"),
        ("%2e", "."),
        ("%2f", "/"),
        ("%5c", "/"),
        ("%3b", ";"),
    ];
    let decode = |path: String, (escape, plain): &(&str, &str)| path.replace(escape, plain);
    let path = escapes.iter().fold(path.to_ascii_lowercase(), decode);
    path.split(['/', '\\'])
        .any(|segment| segment.split(';').next() == Some(".."))
}
