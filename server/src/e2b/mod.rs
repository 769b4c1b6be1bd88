//! The control plane that E2B's SDKs speak to. `docs/e2b.md` says what is supported.

mod describe;
mod listing;
mod options;
mod sandboxes;
mod secrets;
mod templates;
mod usage;
mod volume_files;
mod volumes;
mod webhooks;

use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::daemon::Daemon;
use crate::http::Need::{Administrator, Reader, User};

/// The routes that need a key, and those that take a signed link instead.
pub(crate) fn routes() -> (OpenApiRouter<Daemon>, OpenApiRouter<Daemon>) {
    let in_both_versions = OpenApiRouter::new()
        .routes(User.on(routes!(sandboxes::create)))
        .routes(User.on(routes!(sandboxes::connect)));
    let sandbox = OpenApiRouter::new()
        .routes(Reader.on(routes!(sandboxes::inspect)))
        .routes(Reader.on(routes!(usage::metrics)))
        .routes(User.on(routes!(sandboxes::kill)))
        .routes(User.on(routes!(sandboxes::pause)))
        .routes(User.on(routes!(sandboxes::set_timeout)))
        .routes(User.on(routes!(sandboxes::set_retention)))
        .routes(User.on(routes!(sandboxes::set_network)))
        .routes(User.on(routes!(sandboxes::fork)))
        .routes(User.on(routes!(sandboxes::snapshot)));
    let volume = OpenApiRouter::new()
        .routes(Reader.on(routes!(volume_files::describe)))
        .routes(Reader.on(routes!(volume_files::list)))
        .routes(Reader.on(routes!(volume_files::read)))
        .routes(User.on(routes!(volume_files::update, volume_files::remove)))
        .routes(User.on(routes!(volume_files::make_folder)))
        .routes(User.on(routes!(volume_files::write)));
    let control = in_both_versions
        .clone()
        .nest("/v2", in_both_versions)
        .nest("/sandboxes/{id}", sandbox)
        .nest("/volumecontent/{id}", volume)
        .routes(Reader.on(routes!(listing::running)))
        .routes(Reader.on(routes!(listing::sandboxes)))
        .routes(Reader.on(routes!(listing::snapshots)))
        .routes(Reader.on(routes!(volumes::list)))
        .routes(Reader.on(routes!(volumes::inspect)))
        .routes(Reader.on(routes!(secrets::list)))
        .routes(Reader.on(routes!(secrets::inspect)))
        .routes(User.on(routes!(volumes::create)))
        .routes(User.on(routes!(volumes::remove)))
        .routes(User.on(routes!(secrets::create)))
        .routes(User.on(routes!(secrets::update, secrets::remove)))
        .routes(Administrator.on(routes!(webhooks::list, webhooks::create)))
        .routes(Administrator.on(routes!(webhooks::inspect, webhooks::update, webhooks::remove)))
        .merge(templates::routes())
        .layer(sandboxes::Creations::default())
        .layer(usage::History::default());
    (control, OpenApiRouter::new().routes(routes!(templates::builds::upload)))
}
