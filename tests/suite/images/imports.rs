//! `sortie image import` of plain tarballs. Those that real tools write are in `registry`.

use super::{mock::*, *};

#[test]
fn a_root_tarball_is_the_same_image_however_it_arrives() {
    let rig = rig();
    let archive = tar(&[("a", b"1"), ("manifest.json", b"{}")]);
    rig.write("root.zst", zstd::encode_all(&archive[..], 1).unwrap());
    rig.write("root.tar", archive);
    let script = "sortie image import root.tar a && sortie image import root.zst b &&
        gzip <root.tar | sortie image import - c";
    rig.shell(script).ok();
    let list = image(&rig, &["ls", "--json"]).finish().json_lines();
    assert_eq!(list.len(), 3);
    assert!(list.iter().all(|image| image["id"] == list[0]["id"]));

    rig.write("root.tar", tar(&[("a", b"2")]));
    rig.shell("sortie image rm b c && sortie image import root.tar a")
        .ok();
    assert_eq!((layers(&rig), stored(&rig, "records")), (1, 1));

    let by_id = "sortie image import root.tar b && set -- $(sortie image ls | tail -n 1) &&
        sortie image rm $2";
    rig.shell(by_id).ok();
    assert_store_is_empty(&rig);
}

#[test]
fn sparse_files_arrive_whole_and_sparse_in_every_form_of_gnu_tar() {
    let rig = rig();
    let make = "set -e; mkdir root; cd root; long=$(printf %0150d 0)
        truncate -s $((60 * 65536 + 63)) $long
        for n in $(seq 60); do echo $n | dd of=$long bs=1 seek=$((n * 65536 + n)) conv=notrunc status=none; done
        truncate -s 3M holes; echo start >tail; truncate -s 9M tail; echo plain >z";
    rig.shell(make).ok();
    let sparse = "--format=pax --sparse-version";
    for form in ["--format=gnu".into(), "--format=oldgnu".into()]
        .into_iter()
        .chain(["0.0", "0.1", "1.0"].map(|version| format!("{sparse}={version}")))
    {
        let script = format!(
            "set -e; tar -S {form} -C root -c . | sortie image import --max-image-size=1m - app >/dev/null
            layer=$(echo $SORTIE_DIR/images/v1/layers/*/); diff -r root $layer; du -sk $layer | cut -f1"
        );
        let kib: u32 = rig.shell(&script).ok().trim().parse().unwrap();
        assert!(kib < 1024, "{form}: {kib} KiB");
    }
}

#[test]
fn a_bad_archive_is_one_clear_line_and_leaves_nothing() {
    let rig = rig();
    let whole = tar(&[("a", &[1; 512]), ("b", &[2; 5000])]);
    let saved = json!([{"Config": "c.json", "Layers": ["../../../../../../../outside.tar"]}]);
    let config = json!({"rootfs": {"diff_ids": [digest(&whole)]}}).to_string();
    rig.write("outside.tar", &whole);
    let escaping = tar(&[
        ("manifest.json", saved.to_string().as_bytes()),
        ("c.json", config.as_bytes()),
    ]);
    for (archive, reason) in [
        (&whole[..1024], "truncated"),
        (&whole[..2000], "truncated"),
        (
            &tar(&[("a", &[1; 20_000])]),
            "larger than 10 KiB (raise --max-image-size)",
        ),
        (&tar(&[]), "holds no files"),
        (&tar(&[("oci-layout", b"{}")]), "index.json"),
        (&escaping, "no such file"),
        (b"", "not a tar archive"),
        (b"FROM debian\n", "not a tar archive"),
    ] {
        let args = [
            "import",
            &rig.write("bad", archive),
            "app",
            "--max-image-size=10k",
        ];
        image(&rig, &args).finish().fails(125, reason);
        assert_store_is_empty(&rig);
    }
    image(&rig, &["import", ".", "app"])
        .finish()
        .fails(125, "--rootfs");
    image(&rig, &["import", "none", "app"])
        .finish()
        .fails(125, "no such file");
    image(&rig, &["import", "bad", "App"])
        .finish()
        .fails(125, "lower-case");
}

#[test]
fn a_user_who_is_not_root_imports_and_removes_whatever_the_modes() {
    let rig = rig();
    let script = "set -e
        mkdir -p root/closed && echo x >root/closed/f && mknod root/disk b 8 0
        chown 5:5 root/closed && chmod 0 root/closed/f root/closed && tar -C root -cf root.tar .
        cp $(which sortie) . && chmod 777 memory
        as_user() { setpriv --reuid 1000 --regid 1000 --clear-groups ./sortie image \"$@\"; }
        as_user import root.tar app >/dev/null
        cd $SORTIE_DIR/images/v1/layers/*/ && find * -printf '%p %U %m\n' && cd - >/dev/null
        as_user rm app >/dev/null";
    assert_eq!(
        rig.shell(script).ok(),
        "closed 1000 700\nclosed/f 1000 400\n"
    );
    assert_store_is_empty(&rig);
}
