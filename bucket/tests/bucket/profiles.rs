//! Profiles in the AWS tools' shared files.

use forkling_bucket::Bucket;

use crate::minio::{Minio, USER};
use crate::mock::{Machine, answer, header, in_seconds, keys_as_json, serve, writer};

const KEYS: &str = "
[default]
aws_access_key_id = DEFAULT
aws_secret_access_key = secret
[work]
aws_access_key_id = WORK
aws_secret_access_key = secret
";
const WORK: (&str, &str) = ("AWS_PROFILE", "work");

#[test]
fn variables_come_before_the_named_profile_and_that_before_the_default_one() {
    let machine = Machine::new();
    machine.write(".aws/credentials", KEYS);
    machine.write(".aws/config", "[default]\nregion = eu-west-1\n[profile work]\nregion = eu-north-1");
    assert_eq!(machine.writer(&[]), "DEFAULT/eu-west-1");
    assert_eq!(machine.writer(&[WORK]), "WORK/eu-north-1");
    assert_eq!(machine.writer(&[("AWS_DEFAULT_PROFILE", "work")]), "WORK/eu-north-1");
    assert_eq!(machine.writer(&[WORK, ("AWS_DEFAULT_REGION", "us-west-2")]), "WORK/us-west-2");
    let keys = [WORK, ("AWS_ACCESS_KEY_ID", "VARIABLE"), ("AWS_SECRET_ACCESS_KEY", "secret")];
    assert_eq!(machine.writer(&keys), "VARIABLE/eu-north-1");
    machine.write("other", &KEYS.replace("WORK", "OTHER"));
    assert_eq!(machine.writer(&[WORK, ("AWS_SHARED_CREDENTIALS_FILE", "~/other")]), "OTHER/eu-north-1");
    assert!(!*machine.was_role_asked.lock());
}

#[test]
fn a_profile_gives_the_endpoint() {
    let machine = Machine::new();
    machine.write(".aws/credentials", KEYS);
    let mut address = machine.address(&[WORK]);
    address.variables.remove("AWS_ENDPOINT_URL_S3");
    let (store, nowhere) = (&machine.store, crate::NOWHERE);
    for settings in [
        format!("endpoint_url = {store}"),
        format!("endpoint_url = {nowhere}\nservices = own\n[services own]\ns3 =\n  endpoint_url = {store}"),
    ] {
        machine.write(".aws/config", &format!("[profile work]\n{settings}"));
        assert_eq!(writer(&Bucket::new(address.clone()).unwrap()), "WORK/us-east-1");
    }
}

#[test]
fn a_profile_that_cannot_be_used_never_leads_to_the_machines_role() {
    let machine = Machine::new();
    machine.assert_refused(&[WORK], "there is no profile work in");
    machine.assert_refused(&[("AWS_CONFIG_FILE", "~/absent")], "cannot read");
    let role = "role_arn = arn:aws:iam::123456789012:role/a";
    let sso = "sso_account_id = 1\nsso_role_name = a";
    for (settings, words) in [
        ("region = eu-west-1", "has no credentials"),
        ("no equals sign", "is malformed"),
        ("aws_access_key_id = WORK", "missing aws_secret_access_key"),
        ("credential_process = echo locked >&2; exit 1", "locked"),
        ("credential_process = echo nonsense", "could not parse"),
        ("login_session = arn:aws:iam::123456789012:user/a", "export-credentials --profile work"),
        (role, "source_profile"),
        (&format!("{role}\nsource_profile = gone"), "there is no profile gone"),
        (&format!("{role}\nsource_profile = work\nmfa_serial = 1"), "export-credentials --profile work"),
        (&format!("{role}\nsource_profile = b\n[profile b]\n{role}\nsource_profile = work"), "loop"),
        (&format!("{sso}\nsso_session = gone"), "gone"),
        (&format!("{sso}\nsso_start_url = http://127.0.0.1:1"), "sso_region"),
        (
            &format!("{sso}\nsso_start_url = http://127.0.0.1:1\nsso_region = a"),
            "aws sso login --profile work",
        ),
    ] {
        machine.write(".aws/config", &format!("[profile work]\n{settings}"));
        machine.assert_refused(&[WORK], words);
    }
    machine.write(".aws/config", "[default]\nsso_start_url = http://127.0.0.1:1\nsso_region = a");
    machine.assert_refused(&[], "the profile default");
}

#[test]
fn a_profile_can_ask_for_the_machines_role() {
    let machine = Machine::new();
    machine.write(".aws/config", "[profile work]\ncredential_source = Ec2InstanceMetadata");
    assert_eq!(machine.writer(&[WORK]), "MACHINE/us-east-1");
}

#[test]
fn a_program_gives_the_keys() {
    let machine = Machine::new();
    let keys = machine.write("keys", &keys_as_json("PROGRAM", 3600));
    machine.write(".aws/config", &format!("[profile work]\ncredential_process = cat '{keys}'"));
    assert_eq!(machine.writer(&[WORK]), "PROGRAM/us-east-1");
    machine.write("keys", &keys_as_json("PROGRAM", 0));
    machine.assert_refused(&[WORK], "they have expired");
    machine.write("keys", &keys_as_json("PRO\nGRAM", 3600));
    machine.assert_refused(&[WORK], "control character");
}

#[test]
fn a_role_is_assumed_with_another_profiles_keys() {
    let (machine, server) = (Machine::new(), Minio::start());
    let config = |password: &str| {
        format!(
            "[profile work]\nrole_arn = arn:aws:iam::123456789012:role/a\nsource_profile = base\n\
             [profile base]\naws_access_key_id = {USER}\naws_secret_access_key = {password}"
        )
    };
    let sts = ("AWS_ENDPOINT_URL_STS", server.endpoint.as_str());
    machine.write(".aws/config", &config(&server.password));
    let bucket =
        Bucket::new(machine.address(&[WORK, sts, ("AWS_ENDPOINT_URL_S3", &server.endpoint)])).unwrap();
    bucket.check_conditional_writes("probe").unwrap();
    assert_eq!(crate::count(&bucket, "post"), 0, "the request for credentials does not count");
    assert!(!machine.writer(&[WORK, sts]).starts_with(USER));

    machine.write(".aws/config", &config("mistyped"));
    machine.assert_refused(&[WORK, sts], "does not match the signature");
}

#[test]
fn single_sign_on_uses_the_saved_login_and_renews_it() {
    let machine = Machine::new();
    let portal = serve(|request| match (request.uri().path(), header(&request, "x-amz-sso_bearer_token")) {
        ("/token", _) => answer(200, r#"{"accessToken": "renewed", "expiresIn": 3600}"#),
        ("/federation/credentials", login) => {
            let keys = serde_json::json!({
                "accessKeyId": login, "secretAccessKey": "secret", "sessionToken": "token",
                "expiration": 99_999_999_999_000_u64,
            });
            answer(200, serde_json::json!({ "roleCredentials": keys }).to_string())
        }
        _ => answer(404, ""),
    });
    machine.write(
        ".aws/config",
        "[profile work]\nsso_session = team\nsso_account_id = 1\nsso_role_name = a\n\
         [sso-session team]\nsso_region = eu-west-1\nsso_start_url = http://127.0.0.1:1",
    );
    let variables = [WORK, ("AWS_ENDPOINT_URL_SSO", &portal), ("AWS_ENDPOINT_URL_SSO_OIDC", &portal)];
    machine.assert_refused(&variables, "aws sso login --profile work");

    // It is named by the SHA-1 of the session's name.
    let save = |login: &serde_json::Value| {
        machine.write(".aws/sso/cache/d25187dc137f35c88bc80ec8c3ffbdb17b5eb873.json", &login.to_string())
    };
    save(&serde_json::json!({ "accessToken": "saved", "expiresAt": in_seconds(3600) }));
    assert_eq!(machine.writer(&variables), "saved/us-east-1");
    save(&serde_json::json!({ "accessToken": "saved", "expiresAt": in_seconds(0) }));
    machine.assert_refused(&variables, "expired");
    save(&serde_json::json!({
        "accessToken": "saved", "expiresAt": in_seconds(0), "refreshToken": "a", "clientId": "b",
        "clientSecret": "c", "registrationExpiresAt": in_seconds(3600), "region": "eu-west-1",
    }));
    assert_eq!(machine.writer(&variables), "renewed/us-east-1");
}
