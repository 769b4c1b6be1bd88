//! Which daemon serves each route. One that has no rule here is served by the daemon that gets it.

use axum::RequestExt;
use axum::body::{Body, Bytes};
use axum::extract::{MatchedPath, RawPathParams, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use forkling_engine::{Match, Project, is_reserved};
use serde::Deserialize;

use super::builder::{self, Work};
use super::{Served, Subject, dispatch, refuse_if_gone_back};
use crate::api::PREFIX;
use crate::daemon::Daemon;
use crate::http::{Answer, header_text, query};

/// The ends of the routes of one sandbox or checkpoint that may start a guest.
const STARTS: [&str; 9] = [
    "/resume",
    "/connect",
    "/rollback",
    "/agent",
    "/agent/websocket",
    "/console",
    "/fork",
    "/each",
    "/diff/{other}",
];
/// Those by which a program acts on a sandbox's present state. The page only shows the notice.
const USES_STATE: [&str; 9] = [
    "/connect",
    "/agent",
    "/console",
    "/fork",
    "/each",
    "/diff/{other}",
    "/checkpoint",
    "/snapshots",
    "/export",
];

#[derive(Debug, PartialEq, Eq)]
enum Rule<'a> {
    Anywhere,
    /// By the sandbox or checkpoint in its path. It has the rest of the route.
    Named(Match, &'a str),
    Create,
    /// It works on a build, or only looks at the logs.
    Build {
        is_work: bool,
    },
    Ticket,
}

fn rule_for<'a>(method: &Method, route: &'a str) -> Rule<'a> {
    let reads = method == Method::GET;
    if let Some(own) = route.strip_prefix(PREFIX) {
        return match own.strip_prefix("/sandboxes/{id}").or_else(|| own.strip_prefix("/checkpoints/{id}")) {
            // A lease ends with its connection, so it must not depend on a second daemon's staying.
            Some("/lease") => Rule::Anywhere,
            Some("/tree") if reads => Rule::Anywhere,
            Some(rest) => Rule::Named(Match::Prefix, rest),
            None => match own {
                "/sandboxes" | "/prepare" if !reads => Rule::Create,
                "/uploads" | "/builds" | "/builds/{id}" => Rule::Build { is_work: !reads },
                "/tickets" | "/sessions" => Rule::Ticket,
                _ => Rule::Anywhere,
            },
        };
    }
    let route = route.strip_prefix("/v2").unwrap_or(route);
    match route.strip_prefix("/sandboxes/{id}") {
        Some(rest) => Rule::Named(Match::Exact, rest),
        None if route == "/sandboxes" && !reads => Rule::Create,
        None if route.starts_with("/templates/{id}") && method == Method::DELETE => {
            Rule::Build { is_work: false }
        }
        None if ["/v3/templates", "/template-files/{hash}", "/templates/{id}/files/{hash}"]
            .contains(&route)
            || route.starts_with("/templates/{id}/builds/") =>
        {
            Rule::Build { is_work: true }
        }
        None => Rule::Anywhere,
    }
}

/// What matters of either API's request for a sandbox. One that does not parse is refused by its handler.
#[derive(Default, Deserialize)]
struct Creation {
    name: Option<String>,
    #[serde(rename = "templateID")]
    snapshot: Option<String>,
    /// The path of an upload.
    kernel: Option<String>,
}

fn new_sandbox(daemon: &Daemon, request: &Request, body: &[u8]) -> Subject {
    let Creation { name, snapshot, kernel } = serde_json::from_slice(body).unwrap_or_default();
    if kernel.is_some() {
        return Subject::Builds(Work { project: daemon.engine.project().clone(), ..Work::default() });
    }
    let affinity =
        name.as_deref().or(header_text(request.headers(), "idempotency-key")).map(|it| daemon.qualify(it));
    let snapshot = snapshot.filter(|template| !is_reserved(template)).map(|snapshot| (snapshot, true));
    Subject::New { unless: snapshot.or(name.map(|name| (name, false))), affinity }
}

/// The link for an upload names its project, since it has no key.
#[derive(Deserialize)]
struct UploadLink {
    project: Project,
    template: Option<String>,
}

fn work(daemon: &Daemon, request: &Request, route: &str, parameters: Vec<String>) -> Work {
    let mut work = Work { project: daemon.engine.project().clone(), ..Work::default() };
    match (route.trim_start_matches("/v2"), &parameters[..]) {
        ("/v3/templates", _) => work.is_new = true,
        ("/template-files/{hash}", _) => {
            if let Ok(UploadLink { project, template }) = query(request.uri()) {
                (work.project, work.template) = (project, template);
            }
        }
        ("/templates/{id}" | "/templates/{id}/{name}", parts) => work.template = Some(parts.join("/")),
        ("/templates/{id}/files/{hash}", [name, _]) => work.template = Some(name.clone()),
        (_, [name, build]) => (work.template, work.build) = (Some(name.clone()), Some(build.clone())),
        _ => {}
    }
    work
}

/// Comes after the guard, for the routes that have one.
pub(crate) async fn route(daemon: Daemon, mut request: Request, next: Next) -> Answer<Response> {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let Some((fleet, route)) = daemon.fleet.as_ref().zip(route) else { return Ok(next.run(request).await) };
    let rule = rule_for(request.method(), route.as_str());
    let mut body = None;
    if matches!(rule, Rule::Named(..) | Rule::Create | Rule::Ticket) {
        let (parts, stream) = request.into_parts();
        match Request::from_parts(parts.clone(), stream).extract::<Bytes, _>().await {
            Ok(bytes) => body = Some(bytes),
            Err(rejection) => return Ok(rejection.into_response()),
        }
        request = Request::from_parts(parts, Body::empty());
    }
    if rule == Rule::Anywhere {
        return Ok(next.run(request).await);
    }
    // A path that does not decode is refused by its handler.
    let Ok(parameters) = request.extract_parts::<RawPathParams>().await else {
        return Ok(next.run(request).await);
    };
    let mut parameters = Vec::from_iter(parameters.iter().map(|(_, value)| value.to_owned()));
    let subject = match rule {
        Rule::Named(by, rest) => {
            Subject::Named { reference: parameters.remove(0), by, may_start: STARTS.contains(&rest) }
        }
        Rule::Create => new_sandbox(&daemon, &request, body.as_deref().unwrap_or_default()),
        Rule::Build { .. } => Subject::Builds(work(&daemon, &request, route.as_str(), parameters)),
        Rule::Ticket | Rule::Anywhere => Subject::Fixed("tickets"),
    };
    let project = if let Subject::Builds(work) = &subject { Some(work.project.clone()) } else { None };
    let serve = async |Served { request, id }| {
        if let (Rule::Named(_, rest), Some(id)) = (&rule, &id)
            && USES_STATE.contains(rest)
            && let Err(refusal) = refuse_if_gone_back(&daemon, id).await
        {
            return refusal.into_response();
        }
        let response = next.clone().run(request).await;
        match (&rule, id) {
            _ if !response.status().is_success() => {}
            (Rule::Build { is_work: true }, _) => project.iter().for_each(|it| builder::note_work(fleet, it)),
            // The answer to the first has told the caller, and the second makes it moot.
            (Rule::Named(_, "/resume" | "/rollback"), Some(id)) => {
                _ = refuse_if_gone_back(&daemon, &id).await
            }
            _ => {}
        }
        response
    };
    dispatch(&daemon, subject, (request, body), serve).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_apis_routes_of_a_sandbox_go_to_its_daemon_and_listings_go_nowhere() {
        let rules = [
            (Method::GET, "/forkling/v1/sandboxes/{id}/agent", Rule::Named(Match::Prefix, "/agent")),
            (Method::DELETE, "/forkling/v1/checkpoints/{id}/tree", Rule::Named(Match::Prefix, "/tree")),
            (Method::GET, "/forkling/v1/checkpoints/{id}/tree", Rule::Anywhere),
            (Method::POST, "/v2/sandboxes/{id}/connect", Rule::Named(Match::Exact, "/connect")),
            (Method::DELETE, "/sandboxes/{id}", Rule::Named(Match::Exact, "")),
            (Method::POST, "/v2/sandboxes", Rule::Create),
            (Method::GET, "/v2/sandboxes", Rule::Anywhere),
            (Method::POST, "/v2/templates/{id}/builds/{build}", Rule::Build { is_work: true }),
            (Method::GET, "/templates/{id}/builds", Rule::Anywhere),
        ];
        for (method, route, rule) in rules {
            assert_eq!(rule_for(&method, route), rule, "{method} {route}");
        }
    }
}
