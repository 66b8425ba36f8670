//! An image is its content: through a save, a push and a mirror it keeps its id.

use super::{registry::serve, *};

/// Prints nothing. `base` has what a careless packer would lose: a name twice, a hole, a device, a
/// long name and bytes after the end.
const IMPORT: &str = "set -e; mkdir -p root/bin root/d; cp /bin/busybox root/bin; ln -s busybox root/bin/sh
    echo first >root/d/twice; truncate -s 9m root/hole; mknod root/null c 1 3; echo >root/$(printf 'n%.0s' {1..200})
    tar -C root --sparse -cf base.tar .; echo second >root/d/twice; tar -C root -rf base.tar ./d/twice
    sortie image import base.tar base >/dev/null
    id() { sortie \"${@:2}\" image ls --json | jq -r --arg name $1 'select(.name | contains($name)).id'; }";

#[test]
fn a_saved_image_has_its_layers_byte_for_byte_and_the_same_id_in_another_store() {
    let rig = rig();
    let script = format!(
        "{IMPORT}; printf 'FROM base\\nRUN busybox rm /hole; echo new >/d/new' | sortie build -q --network none -t app - >/dev/null
        sortie image save app -o app.tar; tar -xOf app.tar blobs/sha256/$(sha256sum <base.tar | cut -c1-64) | cmp - base.tar
        sortie --dir memory/other image import app.tar app >/dev/null; [ $(id app) = $(id app --dir memory/other) ]
        sortie --dir memory/other image save app | cmp - app.tar
        sortie --dir memory/other run --image app sh -c 'busybox cat /d/*; [ ! -e /hole ]'
        sortie image history app --json | jq -r .created_by"
    );
    assert_eq!(
        rig.shell(&script).ok(),
        "new\nsecond\nRUN busybox rm /hole; echo new >/d/new\n\n"
    );
}

#[test]
fn an_image_of_an_earlier_release_keeps_its_id_and_still_saves_and_serves_as_a_base() {
    let rig = rig();
    let script = format!(
        "{IMPORT}; before=$(id base); store=$SORTIE_DIR/images/v1
        find $store/layers -maxdepth 1 -type f ! -name '*.json' -delete
        jq -c 'del(.configuration)' $store/records/* >record; cp record $store/records/*
        sortie image save base | sortie --dir memory/other image import - base >/dev/null
        printf 'FROM base\\nRUN echo new >/d/new' | sortie build -q --network none -t app - >/dev/null
        sortie image save app | sortie --dir memory/other image import - app >/dev/null
        [ $(id base) = $before ]; [ $(id app) = $(id app --dir memory/other) ]
        ls -d memory/other/images/v1/layers/*/ | wc -l
        sortie --dir memory/other run --image app sh -c 'busybox cat /d/*'"
    );
    assert_eq!(rig.shell(&script).ok(), "2\nnew\nsecond\n");
}

#[test]
fn a_push_needs_its_login_and_sends_only_what_the_registry_lacks() {
    needs!("docker-registry", "perl");
    let rig = rig();
    rig.shell(r#"perl -e 'print "u:", crypt("p", q($2a$04$) . "." x 22)' >passwords"#)
        .ok();
    let registry = serve(
        &rig,
        "127.0.0.1:5000",
        "auth: {htpasswd: {realm: r, path: passwords}}",
    );
    let script = format!(
        "{IMPORT}; mkdir context; head -c 34m /dev/urandom >context/large; printf 'FROM base\\nCOPY large /' >context/Dockerfile
        sortie build -q -t 127.0.0.1:5000/one -t 127.0.0.1:5000/two context"
    );
    let id = rig.shell(&script).ok();
    let push = |name: &str| {
        image(&rig, &["push", "--json", name])
            .start()
            .finish_slowly()
    };
    push("127.0.0.1:5000/one").fails(125, "add a login for 127.0.0.1:5000");
    push("127.0.0.1:5000/none").fails(125, "there is no image");
    let login = json!({"username": "u", "password": "p"});
    rig.write(
        "config.json",
        json!({"auths": {"127.0.0.1:5000": login}}).to_string(),
    );
    let count = |request: &str| registry.stdout().matches(request).count();
    let digest = push("127.0.0.1:5000/one").json()["digest"].take();
    wait_until("the log", || count("PUT /v2/one/manifests") == 1);
    assert_eq!(
        (count("PATCH /v2/one/"), count("PUT /v2/one/blobs")),
        (2, 3)
    );
    for name in ["127.0.0.1:5000/one", "127.0.0.1:5000/two"] {
        assert_eq!(push(name).json()["digest"], digest);
    }
    wait_until("the log", || count("PUT /v2/two/manifests") == 1);
    // Only the configuration is sent to the second repository.
    assert_eq!(
        (
            count("PUT /v2/one/blobs"),
            count("from=one"),
            count("PUT /v2/two/blobs")
        ),
        (3, 2, 1)
    );
    let pull = [
        "pull",
        "--json",
        "--dir",
        "memory/other",
        "127.0.0.1:5000/two",
    ];
    let pulled = image(&rig, &pull).start().finish_slowly().json();
    assert_has(&pulled, json!({"id": id.trim(), "digest": digest}));
}

#[test]
fn a_push_is_tried_again_after_a_failure_of_the_registry() {
    let rig = rig();
    rig.shell("echo a >a; tar -c a | sortie image import - 127.0.0.1:5000/app")
        .ok();
    let registry = mock::Server::on("127.0.0.1:5000", |request| {
        match (&*request.method, request.earlier) {
            ("HEAD", _) if request.path.contains("blobs") && request.earlier == 0 => {
                mock::Reply::status(503)
            }
            ("HEAD", _) => mock::Reply::status(200),
            ("PUT", 0) => mock::Reply::status(502),
            _ => mock::Reply::status(201),
        }
    });
    let server = rig.serve(&[]);
    let pushed = server
        .call(
            "POST",
            "/v1/images/push",
            json!({"image": "127.0.0.1:5000/app"}),
        )
        .is(200);
    let manifests = registry.requests("manifests/latest");
    assert_eq!(
        (manifests.len(), &pushed["digest"]),
        (2, &json!(mock::digest(manifests[1].body.as_bytes())))
    );
    let history = server
        .get("/v1/images/history?image=127.0.0.1:5000/app")
        .is(200);
    let listed = rig.shell("sortie --json image ls | jq .size_bytes").ok();
    assert_eq!(format!("{}\n", history["history"][0]["size_bytes"]), listed);
}

#[test]
fn a_mirror_is_asked_first_and_one_that_lacks_the_image_is_passed_over() {
    needs!("docker-registry");
    let rig = rig();
    let _registry = serve(&rig, "127.0.0.1:5000", "");
    let script = format!(
        "{IMPORT}; for name in cache/team/app own; do sortie image tag base 127.0.0.1:5000/$name; sortie push 127.0.0.1:5000/$name; done >/dev/null
        export SORTIE_REGISTRY_MIRRORS=127.0.0.1:9=127.0.0.1:5000/empty,127.0.0.1:9=http://127.0.0.1:5000/cache/,127.0.0.1:5000=127.0.0.1:5000/empty
        sortie pull 127.0.0.1:9/team/app 127.0.0.1:5000/own >/dev/null 2>&1; [ $(id :9/team/app) = $(id base) ]"
    );
    rig.shell(&script).ok();
    image(&rig, &["pull", "--registry-mirror", "u:p@host", "a"])
        .finish()
        .fails(125, "not a mirror");
}
