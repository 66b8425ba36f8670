//! Images, through the `docker` command.

use super::*;
use crate::images::mock;

#[test]
fn images_are_named_saved_loaded_and_kept_for_their_containers() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    assert!(
        host.sh("docker pull $BOX; docker pull $BOX")
            .contains("Image is up to date")
    );
    let script = "id=$(docker images -q $BOX); docker tag ${id:0:8} app:1; docker rmi $BOX >/dev/null
        docker images --format '{{.Repository}}:{{.Tag}}'; docker save app:1 > app.tar
        docker load < app.tar >/dev/null; test $(docker images -q) = $id; docker rmi app:1 | cut -d: -f1
        docker images -q; docker load < app.tar; docker create --name user app:1 cat /data/seed >/dev/null";
    assert_eq!(
        host.sh(script),
        "app:1\nUntagged\nDeleted\nLoaded image: app:1\n"
    );
    host.refuses("docker rmi app:1", 1, "must be forced");
    let script = "docker rmi -f app:1; docker start -a user; docker rm user; docker image prune -f | grep -ci '^deleted:'; sortie images --json";
    assert_eq!(
        host.sh(script),
        "Untagged: app:1\nfrom the image\nuser\n1\n"
    );
    host.refuses("docker image inspect app:1", 1, "No such image: app:1");
    host.refuses("docker load < box.tar", 1, "holds no image");
}

#[test]
fn an_image_whose_tag_goes_to_another_stays_without_one() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run -d --name a $BOX sleep 600 >/dev/null; docker exec a sh -c 'echo first >/f'
        first=$(docker commit a snap); docker exec a sh -c 'echo second >/f'; second=$(docker commit a snap)
        docker import box.tar snap >/dev/null; docker rm -f a >/dev/null; docker images -qf dangling=true | wc -l
        docker run --rm $first cat /f; docker run --rm $second cat /f
        docker image prune -f >/dev/null; docker images -qf dangling=true";
    assert_eq!(host.sh(script), "2\nfirst\nsecond\n");
}

#[test]
fn a_pull_uses_the_login_of_its_client() {
    needs_client!("docker/bin/docker");
    needs!("perl");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.sh(r#"perl -e 'print "u:", crypt("p", q($2a$04$) . "." x 22)' >passwords"#);
    let _private = registry::serve(
        &rig,
        "127.0.0.1:5001",
        "auth: {htpasswd: {realm: r, path: passwords}}",
    );
    host.refuses("docker pull 127.0.0.1:5001/box", 1, "pull access denied");
    host.refuses(
        "docker login -u u --password-stdin 127.0.0.1:5001 <<<wrong",
        1,
        "unauthorized",
    );
    host.sh("docker login -u u --password-stdin 127.0.0.1:5001 <<<p");
    assert!(
        host.sh("docker pull 127.0.0.1:5001/box")
            .contains("Downloaded newer image")
    );
}

#[test]
fn sorties_own_removals_leave_the_image_and_the_files_of_a_stopped_container() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.sh("docker run --name web $BOX sh -c 'echo start >>/starts; cat /starts'");
    let image = "$(docker inspect -f '{{.Image}}' web)";
    let layer = "$(docker inspect -f '{{.Id}}' web)";
    let says_who = "is used by the container web";
    host.refuses(&format!("sortie image rm {image}"), 125, says_who);
    host.refuses(&format!("sortie layer rm {layer}"), 125, says_who);
    assert_eq!(host.sh("sortie layer ls --json"), "");

    assert!(host.sh("sortie image rm $BOX 2>&1").contains(says_who));
    let script = "sortie image prune >/dev/null; sortie images | awk 'NR > 1 { print $1, $NF }'
        docker start -a web";
    assert_eq!(host.sh(script), "<none> 1\nstart\nstart\n");
    let script = "docker rm web >/dev/null; sortie image prune >/dev/null; sortie images --json";
    assert_eq!(host.sh(script), "");
}

#[test]
fn an_untagged_image_is_listed_saved_loaded_and_removed_by_its_id() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "id=$(docker import box.tar); sortie images | awk 'NR > 1 { print $1 }'
        docker save $id > untagged.tar; docker rmi $id | cut -d: -f1; docker images -q
        docker image inspect $id &>/dev/null || echo gone
        docker load < untagged.tar | cut -d: -f1; id=$(docker images -qf dangling=true)
        docker tag $id app:1; docker images -qf dangling=true
        sortie image rm app:1; sortie images --json";
    let expected = "<none>\nDeleted\ngone\nLoaded image ID\ndocker.io/library/app:1\n";
    assert_eq!(host.sh(script), expected);
}

#[test]
fn a_pull_without_a_tag_takes_every_tag() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker pull -q $BOX; docker tag $BOX $BOX:1; docker push -q $BOX:1; docker rmi $BOX $BOX:1";
    host.sh(script);
    let script = "for _ in 1 2; do docker pull --all-tags $BOX | grep -E '^Status|Pulling'; done
        docker images --format '{{.Tag}}' | sort";
    let tags = "1: Pulling from box\nlatest: Pulling from box";
    let expected = format!(
        "{tags}\nStatus: Downloaded newer image for {IMAGE}\n{tags}\nStatus: Image is up to date for {IMAGE}\n1\nlatest\n"
    );
    assert_eq!(host.sh(script), expected);
    host.refuses("docker pull -a $BOX-other", 1, "does not exist");
}

#[test]
fn a_search_is_passed_on_and_filtered() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let results = json!([
        {"name": "db", "description": "A database", "star_count": 3, "is_official": true},
        {"name": "team/db", "star_count": 40},
    ]);
    let answer = mock::Reply::ok(json!({"results": results}).to_string());
    let index = mock::Server::start(move |_| answer.clone());
    let search = format!(
        "docker search --format '{{{{.Name}}}} {{{{.StarCount}}}}' {}/db",
        index.host
    );
    for (flags, expected) in [
        ("", "db 3\nteam/db 40\n"),
        ("-f stars=4", "team/db 40\n"),
        ("-f is-official=true", "db 3\n"),
    ] {
        assert_eq!(host.sh(&format!("{search} {flags}")), expected);
    }
    assert_eq!(index.requests("/v1/search?q=db&n=25").len(), 3);
    host.refuses(&format!("{search} --limit 101"), 1, "outside the range");
    host.refuses(
        &format!("{search} -f stars=many"),
        1,
        "invalid filter 'stars=many'",
    );
}
