//! Each API reaches the containers that the other has made.

use super::*;

#[test]
fn sorties_commands_take_dockers_containers_by_name_id_or_short_id() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "id=$(docker run -d --name web -l team=a $BOX sh -c 'echo up; sleep 600')
        until sortie logs web | grep -q up; do :; done
        sortie exec ${id:0:12} touch /mine; sortie restart -t 0 $id; sortie exec web ls /mine
        sortie ls | tail -n +2 | tr -s ' ' | cut -d ' ' -f 2,3,5,10-
        sortie stop -t 0 web; docker inspect -f '{{.State.Status}}' web
        sortie cp web:/mine mine; sortie start web; docker exec web ls /mine; sortie rm -f web";
    let expected =
        format!("web\n/mine\nweb running {IMAGE} sleep 600 team=a\nweb\nexited\nweb\n/mine\nweb\n");
    assert_eq!(host.sh(script), expected);
    host.assert_empty();
}

#[test]
fn docker_reaches_live_containers_of_sortie_and_leaves_their_results_alone() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "sortie launch --id job -l team=a --image $BOX sh -c 'seq 3; sleep 600'
        docker ps --format '{{.Names}} {{.State}} {{.Labels}} {{.Image}}'
        until docker logs job | grep -q 3; do :; done; docker logs --tail 1 job
        docker exec job echo inside; docker inspect -f '{{.State.Running}} {{.Config.Labels.team}}' job
        id=$(sortie launch sleep 600); docker kill ${id:0:12} >/dev/null
        docker stop -t 0 job; docker ps -aq; docker container prune -f >/dev/null
        sortie inspect job | jq -r .outcome; sortie ls -q | wc -l";
    let expected = format!("job\njob running team=a {IMAGE}\n3\ninside\ntrue a\njob\nstopped\n2\n");
    assert_eq!(host.sh(script), expected);
}

#[test]
fn a_restart_policy_keeps_the_image_and_the_files_of_the_first_start() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "sortie launch --id job --restart on-failure --image $BOX \\
            --mount type=volume,source=data,target=/data \\
            sh -c 'echo >> /starts; [ $(wc -l < /starts) = 3 ] && cat /data/seed'
        sortie wait job; sortie logs job; sortie image rm $BOX >/dev/null; sortie volume rm data || echo refused
        sortie cp job:/starts - | tar -xO | wc -l; sortie rm job; sortie volume rm data";
    assert_eq!(
        host.sh(script),
        "job\nfrom the image\nrefused\n3\njob\ndata\n"
    );
    host.assert_empty();
}
