//! Every route, with each key that must not open it. The routes come from the daemon's description, and its guard
//! refuses any that is not there, so none can be left out.

use serde_json::{Value, json};

use super::{json_of, ok, project, request, run_as};
use crate::common::Forkling;

/// These take no key. The first needs a ticket, and the last has a signature in its link.
const OPEN: [&str; 4] =
    ["POST /forkling/v1/sessions", "GET /health", "GET /ready", "PUT /template-files/{hash}"];
/// These make what they name, in the caller's own project.
const MAKING: [&str; 1] = ["PUT /forkling/v1/secrets/{id}"];
/// It hands on the key that asks, and no more.
const OWN_TICKET: &str = "POST /forkling/v1/tickets";
const NOTHING: &str = "nothing-at-all";

struct Route {
    method: String,
    path: String,
    /// Empty if it takes no key.
    role: String,
    query: String,
    body: String,
}

impl Route {
    fn name(&self) -> String {
        format!("{} {}", self.method, self.path)
    }

    /// With `subject` for each part of the path that varies.
    fn call(&self, url: &str, key: Option<&str>, subject: &str) -> (u16, String) {
        let path = self.path.replace("{hash}", "0");
        let parts = path.split('/').map(|part| if part.starts_with('{') { subject } else { part });
        let target = format!("{} {}{}", self.method, Vec::from_iter(parts).join("/"), self.query);
        let (status, answer) = request(url, key, &target, &self.body);
        (status, answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }
}

/// The least that fits a schema, so that a request gets as far as looking up what it names.
fn example(api: &Value, schema: &Value) -> Value {
    if let Some(reference) = schema["$ref"].as_str() {
        return example(api, api.pointer(&reference[1..]).unwrap());
    }
    match schema["type"].as_str() {
        Some("string") => json!("x"),
        Some("integer" | "number") => json!(1 << 20),
        Some("array") => json!([example(api, &schema["items"])]),
        _ => {
            let names = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            Value::from_iter(names.map(|name| (name, example(api, &schema["properties"][name]))))
        }
    }
}

fn routes(api: &Value) -> Vec<Route> {
    let mut all = Vec::new();
    for (path, item) in api["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap().iter().filter(|(key, _)| *key != "parameters") {
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let needed = parameters.filter(|it| it["in"] == "query" && it["required"] == true);
            let query = Vec::from_iter(needed.map(|it| format!("{}=x", it["name"].as_str().unwrap())));
            let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
            let body = match path.rsplit_once('/').unwrap().1 {
                "each" => json!({"commands": ["true"]}),
                "limits" => json!({"idle_ms": 60_000}),
                "timeout" => json!({"timeout": 60}),
                _ if path.ends_with("/secrets/{id}") => json!({"value": "x"}),
                _ => example(api, schema),
            };
            all.push(Route {
                method: method.to_uppercase(),
                path: path.clone(),
                role: operation["security"][0]["key"][0].as_str().unwrap_or_default().to_owned(),
                query: if query.is_empty() { String::new() } else { format!("?{}", query.join("&")) },
                body: if schema.is_null() { String::new() } else { body.to_string() },
            });
        }
    }
    all
}

/// Makes one of everything with `key`, and returns their names and ids.
fn furnish(forkling: &Forkling, key: &str) -> Vec<String> {
    let run = |line: &str| run_as(forkling, key, line).ok();
    let id =
        |line: &str| serde_json::from_str::<Value>(&run(line)).unwrap()[0]["id"].as_str().unwrap().into();
    run("volume create their-volume --size 1M");
    run("secret set their-secret --host example.test");
    run("create -t probe --name their-box");
    run("template build their-template --from their-box");
    run("checkpoint their-box --name their-point");
    run("webhook add http://127.0.0.1:9/ --event updated");
    let names = ["their-box", "their-point", "their-template", "their-volume", "their-secret", "ours-admin"];
    let lists = ["ls", "ls --checkpoints", "volume ls", "secret ls", "key ls", "webhook ls"];
    let builds = request(&forkling.client().status().url, Some(key), "GET /forkling/v1/builds", "").1;
    let build = json_of(&builds)[0]["id"].as_str().unwrap().to_owned();
    let ids = lists.map(|list| id(&format!("{list} --json")));
    names.map(String::from).into_iter().chain(ids).chain([build]).collect()
}

#[test]
fn no_route_opens_without_a_key_or_to_one_that_is_revoked_read_only_or_another_projects() {
    let forkling = Forkling::for_probes("route-table");
    forkling.home.create().unwrap();
    std::fs::write(forkling.home.path().join("config.toml"), "webhooks = ['127.0.0.1:9']").unwrap();
    let url = &forkling.serve(&[]).status().url.clone();
    let [owner, stranger] = ["ours", "others"].map(|name| project(&forkling, name));
    let subjects = furnish(&forkling, &owner);
    let [reader, user, revoked] = ["reader --role read-only", "worker", "gone --role administrator"]
        .map(|key| ok(&forkling, &format!("key create {key} --project ours")));
    ok(&forkling, "key revoke gone --project ours");
    let events = || run_as(&forkling, &owner, "events --after 0").ok();
    let before = events();

    let description = request(url, Some(&reader), "GET /forkling/v1/openapi.json", "").1;
    let routes = routes(&json_of(&description));
    let (open, guarded): (Vec<_>, Vec<_>) = routes.iter().partition(|route| route.role.is_empty());
    assert_eq!(Vec::from_iter(open.iter().map(|route| route.name())), OPEN);
    assert!(guarded.len() > 100, "{}", guarded.len());

    let mut faults = Vec::new();
    for route in guarded {
        let mut check = |is_right: bool, who: &str, answer: &(u16, String)| {
            faults.extend((!is_right).then(|| format!("{} with {who}: {answer:?}", route.name())));
        };
        let has_subject = route.path.contains('{');
        let made_up = route.call(url, Some(&stranger), NOTHING);
        for subject in &subjects[..if has_subject { subjects.len() } else { 1 }] {
            for (who, key) in [("no key", None), ("a revoked key", Some(&*revoked))] {
                let answer = route.call(url, key, subject);
                check(answer.0 == 401, who, &answer);
            }
            let answer = route.call(url, Some(&reader), subject);
            let may_read = route.role == "read-only" && (route.method == "GET" || route.name() == OWN_TICKET);
            check(may_read != (answer.0 == 403), "a read-only key", &answer);
            // A sandbox's token would let it do more. A volume's has the role of its key.
            let has_token = answer.1.split("Token\":\"").skip(1).any(|value| !value.starts_with('"'));
            check(!has_token, "a read-only key, a token", &answer);
            if ["administrator", "operator"].contains(&&*route.role) {
                let answer = route.call(url, Some(&user), subject);
                check(answer.0 == 403, "a user's key", &answer);
            }

            let answer = route.call(url, Some(&stranger), subject);
            let is_right = match (&*route.role, has_subject) {
                ("operator", _) => answer.0 == 403,
                _ if MAKING.contains(&&*route.name()) => answer.0 == 200 || answer.0 == 400,
                (_, true) => answer.0 == 404 && answer.1.replace(subject, NOTHING) == made_up.1,
                (_, false) => !subjects.iter().any(|subject| answer.1.contains(subject)),
            };
            check(is_right, &format!("another project's key, for {subject}"), &answer);
            if MAKING.contains(&&*route.name()) {
                run_as(&forkling, &stranger, &format!("secret rm {subject} {NOTHING}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    let volume = json_of(&request(url, Some(&reader), "GET /volumes/their-volume", "").1);
    let folder = format!("/volumecontent/{}/dir?path=/", volume["volumeID"].as_str().unwrap());
    let with_token = |target: String| request(url, volume["token"].as_str(), &target, "").0;
    assert_eq!([format!("GET {folder}"), format!("POST {folder}new")].map(with_token), [200, 403]);
    assert_eq!(events(), before);
}
