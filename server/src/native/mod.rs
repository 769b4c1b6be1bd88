//! Forkling's own routes. Each handler parses its request, and makes one call of the engine.
//!
//! To add a route, write its handler with a doc comment and `#[utoipa::path]`, list it in [`routes()`] with the role
//! that it needs, and give the client a method for it. A handler's path is relative to where it is nested.

pub mod admin;
mod events;
mod lease;
mod listing;
mod metrics;
pub mod page;
mod projects;
mod sandboxes;
mod search;
mod secrets;
mod templates;
mod transfer;
mod variables;
mod volumes;

use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::PREFIX;
use crate::daemon::Daemon;
use crate::http::Need::{Administrator, Operator, Reader, User};

/// The routes that need a key.
pub(crate) fn routes() -> OpenApiRouter<Daemon> {
    let sandbox_or_checkpoint = OpenApiRouter::new()
        .routes(Reader.on(routes!(listing::subtree)))
        .routes(User.on(routes!(sandboxes::remove)))
        .routes(User.on(routes!(sandboxes::fork)))
        .routes(User.on(routes!(search::remove_tree)))
        .routes(User.on(routes!(search::annotate)))
        .routes(User.on(routes!(search::diff)))
        .routes(User.on(routes!(search::each)))
        .routes(User.on(routes!(search::set_limits)))
        .routes(User.on(routes!(transfer::export)));
    let sandbox = sandbox_or_checkpoint
        .clone()
        .routes(Reader.on(routes!(sandboxes::inspect)))
        .routes(Reader.on(routes!(sandboxes::logs)))
        .routes(User.on(routes!(sandboxes::pause)))
        .routes(User.on(routes!(sandboxes::resume)))
        .routes(User.on(routes!(sandboxes::grow)))
        .routes(User.on(routes!(search::checkpoint)))
        .routes(User.on(routes!(search::rollback)))
        .routes(User.on(routes!(transfer::agent)))
        .routes(User.on(routes!(page::agent)))
        .routes(User.on(routes!(transfer::console)))
        .routes(User.on(routes!(lease::lease)));
    let all = OpenApiRouter::new()
        .nest("/sandboxes/{id}", sandbox)
        .nest("/checkpoints/{id}", sandbox_or_checkpoint.routes(Reader.on(routes!(search::inspect))))
        .routes(Reader.on(routes!(listing::list)))
        .routes(Reader.on(routes!(search::checkpoints)))
        .routes(Reader.on(routes!(listing::tree)))
        .routes(Reader.on(routes!(search::stats)))
        .routes(Reader.on(routes!(templates::list)))
        .routes(Reader.on(routes!(templates::inspect)))
        .routes(Reader.on(routes!(volumes::list)))
        .routes(Reader.on(routes!(volumes::inspect)))
        .routes(Reader.on(routes!(secrets::list)))
        .routes(Reader.on(routes!(secrets::inspect)))
        .routes(Reader.on(routes!(events::list)))
        .routes(Reader.on(routes!(projects::own)))
        .routes(Reader.on(routes!(projects::report)))
        .routes(Reader.on(routes!(page::caller)))
        .routes(Reader.on(routes!(page::ticket)))
        .routes(Reader.on(routes!(admin::status)))
        .routes(Reader.on(routes!(admin::usage)))
        .routes(User.on(routes!(sandboxes::create)))
        .routes(User.on(routes!(sandboxes::prepare)))
        .routes(User.on(routes!(transfer::import)))
        .routes(User.on(routes!(transfer::upload)))
        .routes(User.on(routes!(templates::build)))
        .routes(User.on(routes!(templates::remove)))
        .routes(User.on(routes!(templates::tag)))
        .routes(User.on(routes!(templates::builds)))
        .routes(User.on(routes!(templates::log)))
        .routes(User.on(routes!(volumes::create)))
        .routes(User.on(routes!(volumes::resize, volumes::remove)))
        .routes(User.on(routes!(secrets::put, secrets::remove)))
        .routes(Administrator.on(routes!(projects::keys, projects::create_key)))
        .routes(Administrator.on(routes!(projects::revoke_key)))
        .routes(Operator.on(routes!(projects::list, projects::create)))
        .routes(Operator.on(routes!(projects::set_quota)))
        .routes(Operator.on(routes!(projects::remove)))
        .routes(Operator.on(routes!(admin::collect)))
        .routes(Operator.on(routes!(admin::verify)))
        .routes(Operator.on(routes!(admin::caches)))
        .routes(Operator.on(routes!(admin::daemons)))
        .routes(Operator.on(routes!(admin::latencies)))
        .routes(Operator.on(routes!(admin::confinement)))
        .routes(Operator.on(routes!(admin::shut_down)))
        .routes(Operator.on(routes!(admin::drain)))
        .routes(Operator.on(routes!(admin::take_task, admin::report_task)));
    OpenApiRouter::new().nest(PREFIX, all).routes(Operator.on(routes!(metrics::metrics)))
}
