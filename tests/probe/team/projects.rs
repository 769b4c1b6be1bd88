//! What keeps projects apart besides the routes' paths, and their keys.

use std::fs;
use std::net::TcpListener;

use super::{json_of, ok, project, request, run_as};
use crate::common::Forkling;
use crate::twin::{MIB, Twin};

#[test]
fn projects_use_the_same_names_and_cannot_start_from_each_others_things() {
    let forkling = Forkling::for_probes("projects");
    let client = forkling.serve(&[]);
    let before_projects = Twin::create(&client, 128 * MIB).id;
    let [a, b] = ["a", "b"].map(|name| project(&forkling, name));
    let mut twin = Twin::create(&client.with_key(&a), 128 * MIB);
    twin.write(&client.with_key(&a), 0, 64, 1);
    let point = run_as(&forkling, &a, &format!("checkpoint {} --name point", twin.id)).ok();
    run_as(&forkling, &a, "template build mine --from point").ok();
    run_as(&forkling, &a, "volume create data").ok();
    run_as(&forkling, &a, "secret set token --host example.test").ok();
    let [in_a, in_b] = [&a, &b].map(|key| run_as(&forkling, key, "create -t probe --name same").ok());

    let client = forkling.restart(&[]);
    for line in [
        "create -t mine".to_owned(),
        "create -t a=mine".to_owned(),
        format!("create -t {point}"),
        format!("fork {}", twin.id),
        format!("fork {before_projects}"),
        format!("rollback same {point}"),
        format!("diff same {in_a}"),
        format!("template build stolen --from {point}"),
        "create -t probe --mount data:/data".to_owned(),
        "create -t probe --secret token".to_owned(),
        "inspect a=same".to_owned(),
    ] {
        run_as(&forkling, &b, &line).refused("");
    }
    let url = &client.status().url;
    assert_eq!(
        request(url, Some(&b), "POST /v2/sandboxes", &format!(r#"{{"templateID":"{point}"}}"#)).0,
        404
    );
    assert_eq!(run_as(&forkling, &b, "ls -q").ok(), in_b);
    assert_eq!(ok(&forkling, "ls -q"), before_projects);
    run_as(&forkling, &b, "rm same").ok();
    assert_eq!(client.with_key(&a).inspect("same").unwrap().id.as_str(), in_a);

    // Only the operator acts in another project.
    let as_a = |key: &str| client.with_key(key).in_project(&"a".parse().unwrap());
    assert!(as_a(&b).list().unwrap_err().to_string().contains("acting in another project"));
    as_a(client.key()).resume(&twin.id).unwrap();
    twin.check(&as_a(&a), 0, 100);

    run_as(&forkling, "", "project rm a").refused("sandbox");
    ok(&forkling, "project rm b");
    run_as(&forkling, &b, "ls").refused("key");
}

#[test]
fn only_the_operator_names_a_file_of_the_host() {
    let forkling = Forkling::for_probes("host-paths");
    let url = forkling.serve(&[]).status().url.clone();
    let key = project(&forkling, "a");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    for (route, body) in [
        ("sandboxes", format!(r#"{{"template":"probe","kernel":"{path}"}}"#)),
        ("prepare", format!(r#"{{"template":"probe","kernel":"{path}"}}"#)),
    ] {
        let (status, answer) = request(&url, Some(&key), &format!("POST /forkling/v1/{route}"), &body);
        assert_eq!(status, 403, "{answer}");
    }
    run_as(&forkling, &key, &format!("create -t probe --mount {path}:/in")).refused("config.toml");
}

#[test]
fn a_project_pulls_no_image_from_the_operators_network() {
    let forkling = Forkling::for_probes("private-pulls");
    let client = forkling.serve(&[]);
    let registry = TcpListener::bind("127.0.0.1:0").unwrap();
    let build = format!("template build mine --image {}/private", registry.local_addr().unwrap());
    run_as(&forkling, &project(&forkling, "a"), &build).refused("is not a public address");
    registry.set_nonblocking(true).unwrap();
    assert!(registry.accept().is_err());
    assert!(client.drain().unwrap_err().to_string().contains("the home has projects"));
}

#[test]
fn an_import_gets_secrets_only_if_it_is_trusted_with_them() {
    let forkling = Forkling::for_probes("import-secrets");
    forkling.serve(&[]);
    let file = forkling.home.path().join("export").display().to_string();
    ok(&forkling, "secret set token --host example.test");
    ok(&forkling, "create -t probe --name first --secret token");
    ok(&forkling, &format!("export first {file}"));
    run_as(&forkling, "", &format!("import {file}")).refused("it would use the secret \"token\"");
    ok(&forkling, &format!("import {file} --connect"));
    assert_eq!(ok(&forkling, "ls -q").lines().count(), 2);
}

#[test]
fn keys_and_secrets_are_shown_once_or_never_and_a_token_ends_with_its_key() {
    let forkling = Forkling::for_probes("keys");
    let url = forkling.serve(&["--log-level", "debug"]).status().url.clone();
    let admin = project(&forkling, "a");
    let key = run_as(&forkling, &admin, "key create backend").ok();
    run_as(&forkling, &admin, "key create backend").refused("backend");
    run_as(&forkling, &key, "key create more").refused("needs an administrator's key");
    run_as(&forkling, &key, "secret set token").refused("needs --host");
    run_as(&forkling, &key, "secret set token --host https://example.test/").refused("is not a domain");
    assert_eq!(run_as(&forkling, &key, "secret set token --host example.test").ok(), "${e2b.secrets.token}");

    let volume = request(&url, Some(&key), "POST /volumes", r#"{"name":"data"}"#).1;
    let volume = json_of(&volume);
    let folder = format!("GET /volumecontent/{}/dir?path=/", volume["volumeID"].as_str().unwrap());
    let statuses =
        || [&*folder, "GET /volumes"].map(|target| request(&url, volume["token"].as_str(), target, "").0);
    assert_eq!(statuses(), [200, 401]);
    run_as(&forkling, &admin, "key revoke backend").ok();
    assert_eq!(statuses(), [401, 401]);

    let lists = ["key ls --json", "secret ls --json", "events --json"];
    let shown = lists.map(|line| run_as(&forkling, &admin, line).ok()).concat() + &forkling.logged();
    assert!(
        [&*key, &*admin, "a value of some length"].iter().all(|hidden| !shown.contains(hidden)),
        "{shown}"
    );
    ok(&forkling, "stop");
    for file in fs::read_dir(forkling.home.path()).unwrap().flatten() {
        let contents = fs::read(file.path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&contents).contains(&admin[admin.len() - 20..]), "{file:?}");
    }
}
