use std::os::unix::fs::MetadataExt;

use super::*;

fn lease(image: &str, holder: &str) -> Lease {
    Lease {
        subject: Subject::Image(Digest::of(image)),
        holder: holder.parse().unwrap(),
    }
}

#[test]
fn a_lease_takes_no_inode_and_outlasts_its_process() {
    let folder = tempfile::tempdir().unwrap();
    let longest = lease("a", &"x".repeat(Id::MAX_LENGTH));
    let leases = Leases::open(folder.path()).unwrap();
    leases.mark_complete().unwrap();
    for taken in [&longest, &longest, &lease("a", "b.c"), &lease("b", "b.c")] {
        leases.take(taken.clone()).unwrap();
    }
    assert_eq!(folder.path().join(ANCHOR).metadata().unwrap().nlink(), 6);
    drop(leases);

    let successor = Leases::open(folder.path()).unwrap();
    assert_eq!(successor.holders().len(), 2);
    successor.release_all(&"b.c".parse().unwrap()).unwrap();
    assert_eq!(successor.holders(), std::slice::from_ref(&longest.holder));
    assert_eq!(in_folder(folder.path()).unwrap(), [longest]);
}

#[test]
fn the_name_of_a_lease_keeps_its_stored_form() {
    let name = format!("lease=image={}=job-1", Digest::of("a").hex());
    assert_eq!(Lease::from_name(&name), Some(lease("a", "job-1")));
    assert_eq!(lease("a", "job-1").to_string(), name);
    assert_eq!(Lease::from_name("lease=later=key=job-1"), None);
}

#[test]
fn a_subject_has_holders_until_the_last_of_them_lets_go() {
    let directory = tempfile::tempdir().unwrap();
    let folder = directory.path().join(SERVICE_FOLDER);
    fs::create_dir(&folder).unwrap();
    // What a process leaves that is killed in the middle of a release.
    fs::write(folder.join(lease("b", "x").subject.to_string()), "").unwrap();
    let leases = Leases::open(&folder).unwrap();
    let both = [lease("a", "first"), lease("a", "second")];
    let count = || holders(directory.path(), &both[0].subject).unwrap().len();
    for (taken, expected) in both.iter().zip([1, 2]) {
        leases.take(taken.clone()).unwrap();
        assert_eq!(count(), expected);
    }
    for (released, expected) in both.iter().zip([1, 0]) {
        leases.release(released).unwrap();
        leases.release(released).unwrap();
        assert_eq!(count(), expected);
    }
    assert_eq!(names(&folder).unwrap(), [""; 0]);
}
