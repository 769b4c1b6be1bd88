//! Processes and files, as the SDKs ask for them of a server in the sandbox.

mod connect;
mod download;
mod envelope;
mod file_name;
mod filesystem;
mod follow;
mod list;
mod parts;
mod process;
mod upload;
mod user;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;

use self::connect::{client_stream, server_stream, unary};
use crate::http::Problem;

pub(super) fn routes() -> Router {
    Router::new()
        // A request gets this far only if the sandbox runs.
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/files", get(download::download).post(upload::upload))
        .route("/process.Process/Start", server_stream(process::start, follow::KEEP_ALIVE))
        .route("/process.Process/Connect", server_stream(process::connect, follow::KEEP_ALIVE))
        .route("/process.Process/List", unary(process::list))
        .route("/process.Process/Update", unary(process::update))
        .route("/process.Process/SendSignal", unary(process::send_signal))
        .route("/process.Process/SendInput", unary(process::send_input))
        .route("/process.Process/StreamInput", client_stream(process::stream_input))
        .route("/process.Process/CloseStdin", unary(process::close_input))
        .route("/filesystem.Filesystem/Stat", unary(filesystem::stat))
        .route("/filesystem.Filesystem/MakeDir", unary(filesystem::make_dir))
        .route("/filesystem.Filesystem/Move", unary(filesystem::rename))
        .route("/filesystem.Filesystem/ListDir", unary(filesystem::list))
        .route("/filesystem.Filesystem/Remove", unary(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", server_stream(filesystem::watch, filesystem::KEEP_ALIVE))
        .route("/filesystem.Filesystem/CreateWatcher", unary(filesystem::create_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", unary(filesystem::poll_watcher))
        .route("/filesystem.Filesystem/RemoveWatcher", unary(filesystem::remove_watcher))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        })
}
