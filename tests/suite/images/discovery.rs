//! `sortie image pull --all-tags` and `sortie image search`.

use super::{mock::*, *};

/// A registry of one image, whose lists of tags come from `list`.
fn with_tags(list: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Server {
    let image = Image::of(&[tar(&[("a", b"content")])]);
    Server::start(move |request| match request.path.contains("/tags/list") {
        true => list(request),
        false => image.answer(request),
    })
}

fn page(tags: Value) -> Reply {
    Reply::ok(json!({"name": "app", "tags": tags}).to_string())
}

fn pull_all(rig: &Rig, server: &Server) -> Process {
    image(
        rig,
        &["pull", "--all-tags", &format!("{}/app", server.host)],
    )
    .start()
}

#[test]
fn all_tags_come_from_every_page_of_a_list_also_if_that_never_ends() {
    let rig = rig();
    let server = with_tags(|request| {
        let tags = match request.path.split_once('?') {
            None => json!(["b", "a"]),
            Some((_, "last=token")) => json!(["c"]),
            Some((_, other)) => panic!("asked for {other}"),
        };
        page(tags).with(r#"link: </v2/app/tags/list?last=token>; rel="next""#)
    });
    let printed = pull_all(&rig, &server).finish().ok();
    let names = Vec::from_iter(printed.lines().filter_map(|line| line.split(' ').next()));
    assert_eq!(
        names,
        ["a", "b", "c"].map(|tag| format!("{}/app:{tag}", server.host))
    );
}

#[test]
fn a_list_of_tags_that_cannot_be_used_is_refused_before_any_pull() {
    let rig = rig();
    let too_many = Vec::from_iter((0..=100_000).map(|number| number.to_string()));
    for (reply, words) in [
        (page(json!(["a", "../../other"])), "a tag has 1 to 128"),
        (page(json!(too_many)), "over 100000 tags"),
        (Reply::ok("<html>"), "answer is not valid"),
        (Reply::status(404), "cannot list the tags"),
    ] {
        let server = with_tags(move |_| reply.clone());
        pull_all(&rig, &server).finish().says(125, words);
        assert!(server.requests("manifests").is_empty());
    }
    let emptied = with_tags(|_| page(Value::Null));
    assert_eq!(pull_all(&rig, &emptied).finish().ok(), "");
    let with_tag = ["pull", "-a", &format!("{}/app:1", emptied.host)];
    image(&rig, &with_tag).finish().says(125, "without a tag");
}

#[test]
fn a_search_lists_what_the_registry_finds_as_plain_text() {
    let rig = rig();
    let results = json!([
        {"name": "db", "description": "red\u{1b}[31m\nline", "star_count": 9, "is_official": true},
        {"name": "team/db", "description": null},
    ]);
    let server = Server::start(move |_| Reply::ok(json!({"results": results}).to_string()));
    let term = format!("{}/a db", server.host);
    let table = image(&rig, &["search", "--limit", "2", &term])
        .finish()
        .ok();
    assert_eq!(server.requests("/v1/search?q=a+db&n=2").len(), 1);
    assert!(!table.contains('\u{1b}'), "{table:?}");
    let names = table.lines().filter_map(|line| line.split(' ').next());
    assert_eq!(Vec::from_iter(names), ["NAME", "db", "team/db"]);
    (image(&rig, &["search", "--limit", "101", &term]).finish()).says(125, "[1, 100]");
}
