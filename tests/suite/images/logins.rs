//! Challenges, redirects and credential helpers.

use rustix::process::Signal;

use super::{mock::*, *};

fn app() -> Image {
    Image::of(&[tar(&[("a", b"1")])])
}

fn pull(rig: &Rig, server: &Server) -> Process {
    let path = format!("{}:{}", rig.root, std::env::var("PATH").unwrap());
    let mut command = image(rig, &["pull", &format!("{}/app", server.host)]);
    command.env("PATH", path).start()
}

/// Gives `answer` to those who show `authorization`, and `challenge` to the others.
fn guarded(
    authorization: &'static str,
    challenge: &str,
    answer: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> Server {
    let refusal = Reply::status(401).with(&format!("www-authenticate: {challenge}"));
    Server::start(
        move |request| match request.header("authorization") == authorization {
            true => answer(request),
            false => refusal.clone(),
        },
    )
}

#[test]
fn a_redirect_keeps_its_login_on_one_host_and_another_host_gets_only_its_own() {
    let (rig, app) = (rig(), app());
    let tokens = guarded("Basic bTpt", "Basic", |_| Reply::ok(r#"{"token": "t"}"#));
    let challenge = format!(
        r#"Bearer realm="http://{}/?x=1",scope="repository:mirror/app:pull registry:a:b""#,
        tokens.host
    );
    let mirror = guarded("Bearer t", &challenge, move |request| app.answer(request));
    let elsewhere = format!("location: http://{}", mirror.host);
    let registry = guarded("Basic dTpw", "Basic", move |request| {
        Reply::status(307).with(&match request.path.strip_prefix("/moved") {
            Some(path) => format!("{elsewhere}{path}"),
            None => format!("location: /moved{}", request.path),
        })
    });
    let mut config = json!({"auths": {&registry.host: {"auth": "dTpw"}}});
    rig.write("config.json", config.to_string());
    let advice = format!("add a login for {}", mirror.host);
    pull(&rig, &registry).finish().fails(125, &advice);
    config["auths"][&mirror.host] = json!({"auth": "bTpt"});
    rig.write("config.json", config.to_string());
    pull(&rig, &registry).finish().ok();

    let shown = |requests: Vec<Request>| {
        requests
            .iter()
            .filter(|it| it.header("authorization") == "Basic dTpw")
            .count()
    };
    let moved = registry.requests("/moved");
    assert_eq!(moved.len(), shown(moved));
    assert_eq!(shown(mirror.requests("")) + shown(tokens.requests("")), 0);
    let scopes = "/?x=1&scope=repository%3Amirror%2Fapp%3Apull&scope=registry%3Aa%3Ab&";
    assert_eq!(tokens.requests(scopes).len(), 2);
}

#[test]
fn a_credential_helper_gives_a_password_or_an_identity_token() {
    let (rig, app) = (rig(), app());
    let tokens = Server::start(|request| {
        let by_token = request
            .body
            .contains("grant_type=refresh_token&refresh_token=a%2Bb");
        match by_token || request.header("authorization") == "Basic dTpw" {
            true => Reply::ok(r#"{"access_token": "t"}"#),
            false => Reply::status(401),
        }
    });
    let challenge = format!(r#"Bearer realm="http://{}""#, tokens.host);
    let server = guarded("Bearer t", &challenge, move |request| app.answer(request));
    let host = &server.host;
    for (name, answer) in [
        ("password", r#"echo '{"Username": "u", "Secret": "p"}'"#),
        (
            "token",
            r#"echo '{"Username": "<token>", "Secret": "a+b"}'"#,
        ),
        (
            "empty",
            "echo credentials not found in native keychain; exit 1",
        ),
        ("locked", "echo the keyring is locked; exit 1"),
        ("garbled", "echo secret"),
    ] {
        let script = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] || exit 1\n{answer}\n");
        rig.script(&format!("docker-credential-{name}"), &script);
    }
    let with = |config: Value| {
        rig.write("config.json", config.to_string());
        pull(&rig, &server).finish()
    };
    with(json!({"credsStore": "password", "auths": {host: {}}})).ok();
    with(json!({"credsStore": "locked", "credHelpers": {host: "token"}})).ok();
    with(json!({"credsStore": "missing", "auths": {host: {"auth": "dTpw"}}})).ok();
    with(json!({"auths": {host: {"auth": "dTo=", "identitytoken": "a+b"}}})).ok();
    with(json!({"auths": {host: {"auth": "ｄTpw"}}})).fails(125, "outside ASCII");
    for (name, reason) in [
        ("empty", "add a login"),
        (
            "locked",
            "docker-credential-locked failed: it said: the keyring is locked",
        ),
        ("garbled", "its answer is not a login)"),
        ("missing", "docker-credential-missing failed"),
    ] {
        with(json!({"credsStore": name})).fails(125, reason);
    }
}

#[test]
fn an_interrupt_ends_a_credential_helper_that_hangs() {
    let rig = rig();
    let server = guarded("never", "Basic", |_| Reply::status(500));
    rig.script(
        "docker-credential-slow",
        "#!/bin/sh\n: >begun; exec sleep 600\n",
    );
    rig.write("config.json", r#"{"credsStore": "slow"}"#);
    let pulling = pull(&rig, &server);
    wait_until("the helper", || std::fs::exists(rig.path("begun")).unwrap());
    pulling.signal(Signal::INT);
    pulling.finish().exits(130);
    assert_store_is_empty(&rig);
}

#[test]
fn an_insecure_registry_is_tried_with_tls_first_and_once() {
    let rig = rig();
    let server = app().serve(|_, reply| reply);
    pull(&rig, &server).finish().ok();
    assert_eq!((server.handshakes(), server.requests("").len()), (1, 4));
}

#[test]
fn a_password_in_a_name_or_url_is_never_shown() {
    let rig = rig();
    let server = guarded(
        "Basic bWU6c2UvY3JldA==",
        "Basic",
        |request| match &*request.path {
            "/start" => Reply::status(302).with("location: end"),
            _ => Reply::ok("in"),
        },
    );
    let url = |password| format!("http://me:{password}@{}/start", server.host);
    assert_eq!(
        rig.run(&["--fetch", &url("se%2Fcret"), "cat", "start"])
            .ok(),
        "in"
    );
    for password in ["secret", "se/cret", "se#cret", "cret?se"] {
        let url = url(password);
        for args in [
            &["run", "--fetch", &url, "true"][..],
            &["run", "--image", &url],
            &["image", "pull", &url],
            &["image", "rm", &url[7..]],
        ] {
            let output = rig.sortie(args).finish();
            assert!(!output.exits(125).stderr.contains("cret"), "{output:?}");
        }
    }
}
