//! `sortie image pull` against registries that misbehave.

use rustix::process::Signal;

use super::{mock::*, *};

fn two_layers() -> [Vec<u8>; 2] {
    [tar(&[("a", b"low")]), tar(&[("b", &[7; 100_000])])]
}

fn pull(rig: &Rig, server: &Server, flags: &[&str]) -> Process {
    let name = format!("{}/team/app:1", server.host);
    image(rig, &["pull", &name]).args(flags).start()
}

#[test]
fn a_pull_takes_this_platform_and_only_the_layers_that_are_missing() {
    let rig = rig();
    let [low, top] = two_layers();
    let (base, app) = (
        Image::of(std::slice::from_ref(&low)),
        Image::of(&[low, top]),
    );
    let servers = [&base, &app].map(|image| image.serve(|_, reply| reply));
    pull(&rig, &servers[0], &[]).finish().ok();
    let pulled = pull(&rig, &servers[1], &["--json"]).finish().json();
    assert_has(
        &pulled,
        json!({"digest": app.index, "layers": 2, "containers": 0}),
    );
    assert!(servers[1].requests(&app.layers[0]).is_empty());
    let by_digest = format!("{}/team/app@{}", servers[1].host, app.index);
    image(&rig, &["pull", &by_digest]).finish().ok();
    assert_eq!(servers[1].requests(&app.layers[1]).len(), 1);

    let name = pulled["name"].as_str().unwrap();
    assert!(image(&rig, &["ls"]).finish().ok().contains(name));
    image(&rig, &["rm", name]).finish().ok();
    assert_eq!(layers(&rig), 2);
    image(&rig, &["rm", name, &by_digest])
        .finish()
        .fails(125, "there is no image");
    assert_eq!(layers(&rig), 1);
}

#[test]
fn each_refusal_of_a_registry_is_one_clear_line_and_leaves_nothing() {
    let rig = rig();
    let words = r#"{"errors": [{"message": "no\u001b[2J\nway"}]}"#;
    let challenge = Reply::status(401).with("www-authenticate: Basic realm=\"r\"");
    let cases = [
        (
            challenge,
            "401 Unauthorized (check the name, or add a login",
            1,
        ),
        (
            Reply {
                status: 404,
                ..Reply::ok(words)
            },
            r"404 Not Found: no\u{1b}[2J\nway (check",
            1,
        ),
        (
            Reply::status(429).with("retry-after: 0"),
            "429 Too Many Requests (tried 9 times",
            9,
        ),
        (
            Reply::status(503).with("retry-after: Sun, 06 Nov 1994 08:49:37 GMT"),
            "503 Service Unavailable (tried 4 times",
            4,
        ),
        (
            Reply::status(429).with("retry-after: Fri, 01 Jan 2100 00:00:00 GMT"),
            "(try again in ",
            1,
        ),
        (
            Reply::status(429).with("retry-after: 3600"),
            "(try again in 1h)",
            1,
        ),
        (Reply::status(0).stalling_after(0), "sent nothing for 1s", 1),
        (Reply::ok("<html>"), "its manifest is not valid", 1),
        (
            Reply::ok(r#"{"schemaVersion": 1}"#),
            "neither OCI nor Docker schema 2",
            1,
        ),
        (Reply::ok(vec![b' '; 9 << 20]), "larger than 8 MiB", 1),
        (
            Reply::ok("{}").with(&format!("docker-content-digest: {}", digest(b""))),
            "wrong digest",
            1,
        ),
    ];
    for (reply, reason, attempts) in cases {
        let stall = if reply.hang { "1s" } else { "50s" };
        let server = Server::start(move |_| reply.clone());
        pull(&rig, &server, &["--pull-stall", stall])
            .finish()
            .fails(125, reason);
        assert_eq!(server.requests("").len(), attempts, "{reason}");
        assert_store_is_empty(&rig);
    }
}

#[test]
fn a_bad_image_is_refused_and_leaves_nothing() {
    let rig = rig();
    let [low, top] = two_layers();
    let refused = |server: Server, flags: &[&str], reason| {
        pull(&rig, &server, flags).finish().fails(125, reason);
        assert_store_is_empty(&rig);
    };
    let good = Image::of(&two_layers());
    let changed = |_: &Request, reply: Reply| Reply::ok(vec![0; reply.body.len()]);
    refused(good.serve(changed), &[], "layer 2: wrong digest");
    let longer = |_: &Request, reply: Reply| Reply::ok(reply.body.repeat(2));
    refused(good.serve(longer), &[], "larger than the manifest says");
    refused(
        good.serve(|_, _| Reply::status(404)),
        &[],
        "layer 2: the server answered 404",
    );
    let small = ["--max-image-size", "50k"];
    refused(
        good.serve(|_, reply| reply),
        &small,
        "50 KiB (raise --max-image-size)",
    );

    let served = |image: Image| image.serve(|_, reply| reply);
    let bomb = zstd::encode_all(&top[..], 1).unwrap();
    refused(
        served(Image::of(&[low.clone(), bomb])),
        &small,
        "layer 2: it is larger than",
    );
    refused(
        served(Image::of(&[low, top[..5000].into()])),
        &[],
        "truncated",
    );
    let edited = |edit: fn(&mut Value)| served(Image::edited(&two_layers(), edit));
    refused(
        edited(|it| it["rootfs"]["diff_ids"][1] = digest(b"").into()),
        &[],
        "wrong digest",
    );
    refused(
        edited(|it| it["architecture"] = OTHER_ARCHITECTURE.into()),
        &[],
        &format!("not linux/{ARCHITECTURE}"),
    );
}

#[test]
fn a_download_goes_on_where_it_broke_off() {
    let rig = rig();
    let app = Image::of(&two_layers());
    let server = app.serve(|request, reply| match request.earlier {
        0 => Reply::status(503),
        1 => Reply {
            cut: Some(1000),
            ..reply
        },
        2 => reply.stalling_after(2000),
        _ => reply,
    });
    pull(&rig, &server, &["--pull-stall", "3s"]).finish().ok();
    let requests = server.requests(&app.layers[1]);
    let ranges: Vec<_> = requests.iter().map(|it| it.header("range")).collect();
    assert_eq!(ranges, ["", "", "bytes=1000-", "bytes=3000-"]);
}

#[test]
fn tokens_are_fetched_with_the_login_renewed_and_never_sent_on() {
    let rig = rig();
    let app = Image::of(&two_layers());
    let storage = app.serve(|_, reply| reply);
    let tokens = Server::start(|request| match request.header("authorization") {
        "Basic dTpw" => Reply::ok(format!(r#"{{"access_token": "t{}"}}"#, request.earlier)),
        _ => Reply::status(401),
    });
    let challenge = format!(
        r#"www-authenticate: Bearer realm="http://{}/",service="s""#,
        tokens.host
    );
    let elsewhere = format!("location: http://{}", storage.host);
    let server = Server::start(move |request| {
        let is_blob = request.path.contains("/blobs/");
        match (request.header("authorization"), is_blob) {
            ("Bearer t1", false) => app.answer(request),
            ("Bearer t2", true) => Reply::status(307).with(&(elsewhere.clone() + &request.path)),
            _ => Reply::status(401).with(&challenge),
        }
    });
    pull(&rig, &server, &[]).finish().fails(125, "add a login");
    rig.write(
        "config.json",
        json!({"auths": {&server.host: {"auth": "dTpw"}}}).to_string(),
    );
    pull(&rig, &server, &[]).finish().ok();
    assert_eq!(
        tokens
            .requests("scope=repository%3Ateam%2Fapp%3Apull&service=s")
            .len(),
        3
    );
    assert!(
        storage
            .requests("")
            .iter()
            .all(|it| it.header("authorization").is_empty())
    );
}

#[test]
fn an_interrupted_pull_leaves_the_store_whole() {
    for (signal, layers_left) in [(Signal::INT, 0), (Signal::KILL, 1)] {
        let rig = rig();
        let app = Image::of(&two_layers());
        let server = app.serve(|request, reply| match request.earlier {
            0 => reply.stalling_after(1000),
            _ => reply,
        });
        let first = pull(&rig, &server, &[]);
        let stalled = || !server.requests(&app.layers[1]).is_empty();
        wait_until("the first layer", || layers(&rig) == 1 && stalled());
        image(&rig, &["prune"]).finish().fails(125, "busy");
        first.signal(signal);
        assert_ne!(first.finish().code, 0);
        assert_eq!(image(&rig, &["ls", "--json"]).finish().ok(), "");
        assert_eq!(layers(&rig), layers_left);
        pull(&rig, &server, &[]).finish().ok();
        assert_eq!(server.requests(&app.layers[0]).len(), 2 - layers_left);
        assert_eq!((layers(&rig), stored(&rig, "tmp")), (2, 0));
    }
}

#[test]
fn a_full_disk_is_named_and_leaves_nothing() {
    let rig = rig();
    rig.tmpfs(&rig.path("memory"), "size=96k");
    let server = Image::of(&two_layers()).serve(|_, reply| reply);
    pull(&rig, &server, &[])
        .finish()
        .fails(125, "no space left");
    assert_store_is_empty(&rig);
}

#[test]
fn an_image_that_is_up_to_date_costs_one_head_and_is_found_by_its_digest() {
    let rig = rig();
    let app = Image::of(&two_layers());
    let served = std::sync::Arc::new(std::sync::Mutex::new(app.clone()));
    let current = served.clone();
    let server = Server::start(move |request| {
        let image = current.lock().unwrap();
        match request.method.as_str() {
            "HEAD" => Reply::status(200).with(&format!("docker-content-digest: {}", image.index)),
            _ => image.answer(request),
        }
    });
    let first = pull(&rig, &server, &["--json"]).finish().json();
    let before = server.requests("").len();
    assert_eq!(pull(&rig, &server, &["--json"]).finish().json(), first);
    let methods = server.requests("").into_iter().map(|asked| asked.method);
    assert_eq!(Vec::from_iter(methods.skip(before)), ["HEAD"]);

    let tag = |repository| {
        let by_digest = format!("{}/{repository}@{}", server.host, app.index);
        image(&rig, &["tag", &by_digest, "copy"]).finish()
    };
    tag("team/app").ok();
    tag("team/other").fails(125, "there is no image");

    let newer = Image::of(&[tar(&[("c", b"new")])]);
    *served.lock().unwrap() = newer.clone();
    let second = pull(&rig, &server, &["--json"]).finish().json();
    assert_eq!(second["digest"], newer.index);
}
