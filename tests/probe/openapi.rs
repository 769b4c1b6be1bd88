//! The OpenAPI description, held against a live daemon.

use serde_json::Value;

use crate::access::curl;
use crate::common::Forkling;

#[test]
fn the_description_has_every_type_that_it_names() {
    let forkling = Forkling::for_probes("description");
    let url = format!("{}/forkling/v1/openapi.json", forkling.serve(&[]).status().url);
    let (_, text) = curl(&forkling, &[&url], &[]);
    let api: Value = serde_json::from_str(&text).unwrap();
    for after_reference in text.split(r##""$ref":"#"##).skip(1) {
        let (pointer, _) = after_reference.split_once('"').unwrap();
        assert!(api.pointer(pointer).is_some(), "{pointer} is missing");
    }
    let pause = &api["paths"]["/forkling/v1/sandboxes/{id}/pause"]["post"];
    let answer = &pause["responses"]["200"]["content"]["application/json"]["schema"];
    assert_eq!(answer["$ref"], "#/components/schemas/SandboxInfo");
    assert!(api["components"]["schemas"]["SandboxInfo"]["properties"]["state"].is_object());
}

mod long {
    use std::fs;
    use std::process::Command;

    use forkling_engine::CheckpointOptions;

    use crate::common::{Forkling, Outcome};
    use crate::twin::{MIB, Twin};

    /// `make test-long` installs it.
    const SCHEMATHESIS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/venv/bin/schemathesis");

    /// `more` is added to the settings.
    fn fuzz(forkling: &Forkling, more: &str, arguments: &[&str]) {
        let scratch = tempfile::tempdir().unwrap();
        let settings = format!("{}\n{more}", include_str!("schemathesis.toml"));
        fs::write(scratch.path().join("schemathesis.toml"), settings).unwrap();
        let client = forkling.client();
        let mut command = Command::new(SCHEMATHESIS);
        command.args(["run", &format!("{}/forkling/v1/openapi.json", client.status().url)]).args(arguments);
        if forkling.host != "native" {
            // The emulated host shares the cache, so these would boot Linux again and again.
            command.args(
                ["/sandboxes", "/prepare"].map(|path| format!("--exclude-name=POST /forkling/v1{path}")),
            );
        }
        command.current_dir(scratch.path()).env("KEY", client.key()).env("NO_PROXY", "*");
        let outcome = Outcome::of(&mut command, &[]);
        assert_eq!(outcome.code, 0, "{}\n{}", outcome.stdout, outcome.stderr);
        assert!(outcome.stdout.contains(" passed"), "{}", outcome.stdout);
    }

    #[test]
    fn random_requests_get_the_answers_that_are_described() {
        let mut forkling = Forkling::for_probes("schemathesis");
        // Without the default templates' disks, no request boots Linux.
        let cache = tempfile::tempdir().unwrap();
        if forkling.host == "native" {
            forkling.environment.push(("FORKLING_CACHE", cache.path().display().to_string()));
        }
        let client = forkling.serve(&[]);
        fuzz(&forkling, "", &[]);

        // Again with a sandbox that exists, for the answers that only it can give. A random count could start
        // thousands of forks, and the probe has no agent for the rest.
        let twin = Twin::create(&client, 128 * MIB);
        client.checkpoint(&twin.id, &CheckpointOptions::default()).unwrap();
        let parameters = format!("[parameters]\n\"path.id\" = \"{}\"", twin.id);
        let without =
            ["--exclude-method=DELETE", "--exclude-path-regex=/(fork|each|diff/.*|\\{id\\}/metrics)$"];
        fuzz(&forkling, &parameters, &without);
        assert!(!forkling.logged().contains("panicked"));
        assert!(client.verify().unwrap().damaged.is_empty());
    }
}
