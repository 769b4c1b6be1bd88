//! What each route asks of a key. It is part of the route's description, and a route without it is refused.

use std::collections::HashMap;

use axum::http::Method;
use forkling_engine::{Error, KeyInfo, Role};
use utoipa::openapi::OpenApi;
use utoipa::openapi::path::{Operation, PathItem};
use utoipa::openapi::security::SecurityRequirement;
use utoipa_axum::router::UtoipaMethodRouter;

/// The description's ways to send a key.
pub(crate) const SCHEMES: [&str; 2] = ["key", "bearer"];

/// The least that a key must be.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    Reader,
    User,
    Administrator,
    /// An administrator of the default project.
    Operator,
}

impl Need {
    const ALL: [Self; 4] = [Self::Reader, Self::User, Self::Administrator, Self::Operator];

    fn as_str(self) -> &'static str {
        match self {
            Self::Reader => "read-only",
            Self::User => "user",
            Self::Administrator => "administrator",
            Self::Operator => "operator",
        }
    }

    fn requirements(self) -> Vec<SecurityRequirement> {
        SCHEMES.map(|scheme| SecurityRequirement::new(scheme, [self.as_str()])).into()
    }

    /// Notes it in the description of the routes.
    pub fn on<S>(self, (schemas, mut paths, router): UtoipaMethodRouter<S>) -> UtoipaMethodRouter<S> {
        for (_, operation) in paths.paths.values_mut().flat_map(operations) {
            operation.security = Some(self.requirements());
        }
        (schemas, paths, router)
    }

    /// `what` is the subject of the refusal.
    pub fn check(self, key: &KeyInfo, what: &str) -> Result<(), Error> {
        let (is_met, needed) = match self {
            Self::Reader => (true, ""),
            Self::User => (key.role >= Role::User, "a user's key"),
            Self::Administrator => (key.role == Role::Administrator, "an administrator's key"),
            Self::Operator => (key.is_operator(), "an administrator's key of the default project"),
        };
        let KeyInfo { name, role, project, .. } = key;
        ensure!(
            is_met,
            Error::forbidden(format!(
                "{what} needs {needed}; the key {name} has the role {role} in {project}"
            ))
        );
        Ok(())
    }
}

pub(crate) fn operations(item: &mut PathItem) -> impl Iterator<Item = (Method, &mut Operation)> {
    let all = [
        (Method::GET, &mut item.get),
        (Method::POST, &mut item.post),
        (Method::PUT, &mut item.put),
        (Method::PATCH, &mut item.patch),
        (Method::DELETE, &mut item.delete),
    ];
    all.into_iter().filter_map(|(method, operation)| Some((method, operation.as_mut()?)))
}

/// By path and method.
pub(crate) struct Needs(HashMap<String, Vec<(Method, Need)>>);

impl Needs {
    pub fn of(api: &mut OpenApi) -> Self {
        let need = |(method, operation): (Method, &mut Operation)| {
            let is_stated = |need: &Need| operation.security == Some(need.requirements());
            Some((method, Need::ALL.into_iter().find(is_stated)?))
        };
        Self(
            api.paths
                .paths
                .iter_mut()
                .map(|(path, item)| (path.clone(), operations(item).filter_map(need).collect()))
                .collect(),
        )
    }

    pub fn get(&self, path: &str, method: &Method) -> Option<Need> {
        let method = if method == Method::HEAD { &Method::GET } else { method };
        self.0.get(path)?.iter().find(|(own, _)| own == method).map(|(_, need)| *need)
    }
}
