//! The OpenAPI description. Each handler describes itself, and this adds what holds for all of them.

use axum::Extension;
use axum::body::Bytes;
use axum::http::header;
use axum::response::IntoResponse;
use forkling_engine::SortKey;
use utoipa::openapi::path::{Parameter, ParameterIn};
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, Required, Response};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::{ErrorBody, KEY_HEADER};
use crate::daemon::Daemon;
use crate::http::{Need, SCHEMES, operations};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "Forkling",
        description = "Forkling's own routes are under /forkling/v1, and E2B's control plane is at the root. \
            An empty request body stands for all the defaults. Answers show each variable's value as `<hidden>`. \
                       Each route names the least role that its key needs. `operator` is an administrator of the \
                       default project, who acts in another with the header `Forkling-Project`."
    ),
    components(schemas(ErrorBody, SortKey))
)]
struct Common;

/// The description's JSON.
#[derive(Clone)]
pub(super) struct Description(Bytes);

impl Description {
    /// Gives it to its route.
    pub fn layer(routes: OpenApi) -> Extension<Self> {
        Extension(Self(complete(routes).to_json().expect("plain data always encodes").into()))
    }
}

pub(super) fn routes() -> OpenApiRouter<Daemon> {
    OpenApiRouter::new().routes(Need::Reader.on(routes!(description)))
}

/// This description.
#[utoipa::path(get, path = "/forkling/v1/openapi.json", responses((status = 200, body = Object)))]
async fn description(Extension(Description(json)): Extension<Description>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], json)
}

fn complete(routes: OpenApi) -> OpenApi {
    let mut api = <Common as utoipa::OpenApi>::openapi().merge_from(routes);
    let components = api.components.get_or_insert_default();
    let key = ApiKey::Header(ApiKeyValue::new(KEY_HEADER.to_uppercase()));
    components.add_security_scheme(SCHEMES[0], SecurityScheme::ApiKey(key));
    components.add_security_scheme(SCHEMES[1], SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let error = Content::new(Some(Ref::from_schema_name(ErrorBody::name())));
    let error =
        Response::builder().description("Refused or failed").content("application/json", error).build();
    for (path, item) in &mut api.paths.paths {
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        item.parameters = Some(names.map(|name| path_parameter(name).into()).collect());
        for (_, operation) in operations(item) {
            // These are the handlers' names, which are not unique.
            operation.operation_id = None;
            for response in operation.responses.responses.values_mut() {
                if let RefOr::T(response) = response {
                    response.description = "Done".to_owned();
                }
            }
            operation.responses.responses.insert("default".to_owned(), error.clone().into());
            // An empty body stands for all the defaults.
            if let Some(RefOr::T(body)) = &mut operation.request_body {
                body.required = None;
            }
        }
    }
    api
}

fn path_parameter(name: &str) -> Parameter {
    let parameter = Parameter::builder().name(name).parameter_in(ParameterIn::Path);
    parameter.required(Required::True).schema(Some(String::schema())).build()
}
