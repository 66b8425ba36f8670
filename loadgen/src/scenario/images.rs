//! A build against Buildah, and a pull against Podman, each by its command line.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::{
    host::processes::{Child, Process, output_of},
    launcher::HIDE_THE_HOSTS_STATE,
    roots::image_name,
    task::{Ending, Task},
    trial::Bench,
};

/// Of each kind.
const STEPS: usize = 10;
const BUILT: &str = "loadgen-built";
/// One file in so many is large. With these sizes, 14,000 files have about 120 MB with gzip.
const LARGE_EVERY: u64 = 140;
const FILE_BYTES: [usize; 2] = [10_000, 1_400_000];

/// Runs scripts in a folder of their own, with the commands `sortie`, `buildah` and `podman`.
struct Shell<'a> {
    bench: &'a Bench<'a>,
    folder: PathBuf,
}

impl<'a> Shell<'a> {
    fn new(bench: &'a Bench<'a>) -> Result<Self> {
        let folder = bench.dir.join("images");
        fs::create_dir_all(folder.join("helpers"))?;
        // Buildah looks for netavark, which it does not run for the host's network.
        symlink("/bin/true", folder.join("helpers/netavark"))?;
        let settings = format!(
            "[containers]\ndefault_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\n\
             [engine]\nhelper_binaries_dir = [{:?}]\n",
            folder.join("helpers")
        );
        fs::write(folder.join("containers.conf"), settings)?;
        Ok(Self { bench, folder })
    }

    async fn run(&self, script: &str) -> Result<String> {
        let peers = "flags='--root peer --runroot /run/peer --storage-driver overlay'
            sortie() { \"$SORTIE\" \"$@\"; }";
        let mut command = Command::new("unshare");
        command.args([
            "--mount",
            "sh",
            "-ec",
            HIDE_THE_HOSTS_STATE,
            "-",
            "sh",
            "-ec",
        ]);
        command
            .arg(format!("{peers}\n{script}"))
            .current_dir(&self.folder);
        command
            .env("SORTIE", &self.bench.settings.sortie)
            .env("SORTIE_DIR", self.bench.dir.join("sortie"));
        command.env("CONTAINERS_CONF", self.folder.join("containers.conf"));
        output_of(command).await
    }

    /// The time of `script` and of a sync of what it has written. It pays for nothing that came before.
    async fn timed(&self, script: &str) -> Result<f64> {
        let timed = format!(
            "sync -f .; a=$(date +%s%N); {{ {script}; }} >/dev/null; sync -f .; echo $(($(date +%s%N) - a))"
        );
        Ok(self.run(&timed).await?.trim().parse::<f64>()? / 1e9)
    }

    fn figures(&self, name: &str, peer: &str, [ours, theirs]: [f64; 2]) {
        self.bench.figure(&format!("seconds_of_{name}"), ours);
        self.bench
            .figure(&format!("seconds_of_{name}_with_{peer}"), theirs);
        self.bench
            .figure(&format!("{name}_times_as_fast_as_{peer}"), theirs / ours);
    }
}

async fn check(bench: &Bench<'_>, image: &str, script: String) -> Result<()> {
    let task =
        Task::shell(bench.new_id(), bench.job(), script, Ending::Code(0)).with("image", image);
    bench.launch(&task, Instant::now(), &bench.recorder).await
}

pub async fn build(bench: &Bench<'_>) -> Result<()> {
    let (shell, base) = (Shell::new(bench)?, image_name(0));
    let [buildah, crun] =
        ["buildah", "crun"].map(|name| bench.settings.find_runtime(name.as_ref()));
    let (buildah, crun) = (format!("{:?} $flags", buildah?), crun?);
    let context = shell.folder.join("context");
    fs::create_dir(&context)?;
    let mut dockerfile = format!("FROM {base}\n");
    for step in 0..STEPS {
        fs::write(context.join(step.to_string()), format!("{step}\n"))?;
        dockerfile += &format!("COPY {step} /in/\nRUN cat /in/{step} >>/all\n");
    }
    fs::write(context.join("Dockerfile"), dockerfile)?;
    shell
        .run(&format!(
            "sortie image save {base} -o base.tar; {buildah} pull -q oci-archive:base.tar"
        ))
        .await?;
    // Each has its default isolation. Sortie's steps are on its bridge, and Buildah's need no network set up.
    let ours = format!("sortie build -q -t {BUILT} context");
    let theirs = format!(
        "{buildah} build -q --layers --pull=never --network host --runtime {crun:?} -t {BUILT} context"
    );
    for name in ["build", "cached_build"] {
        shell.figures(
            name,
            "buildah",
            [shell.timed(&ours).await?, shell.timed(&theirs).await?],
        );
    }
    let all = Vec::from_iter((0..STEPS).map(|step| step.to_string())).join(" ");
    check(
        bench,
        BUILT,
        format!("[ \"$(echo $(cat /all))\" = '{all}' ]"),
    )
    .await
}

pub async fn pull(bench: &Bench<'_>) -> Result<()> {
    let (shell, count) = (Shell::new(bench)?, bench.settings.count);
    let podman = bench.settings.find_runtime("podman".as_ref())?;
    write_files(&shell.folder.join("layer/data"), count)?;
    shell.run("ip link set lo up").await?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let config = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: registry}}}}\nhttp: {{addr: '{address}'}}\n"
    );
    fs::write(shell.folder.join("registry.yml"), config)?;
    let mut serve = Command::new("docker-registry");
    serve
        .args(["serve", "registry.yml"])
        .current_dir(&shell.folder)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let registry = Child::spawn(serve)?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while TcpStream::connect(address).is_err() {
        ensure!(Instant::now() < deadline, "docker-registry does not answer");
        ensure!(registry.exit().is_none(), "docker-registry has ended");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let image = format!("{address}/large");
    let push = format!(
        "export SORTIE_DIR=pusher; tar -c -C {:?} . -C \"$PWD/layer\" data | sortie image import - {image} >&2
        sortie push {image} >&2; du -sb registry | cut -f1",
        bench.roots.rootfs()
    );
    bench.figure(
        "megabytes_with_gzip",
        shell.run(&push).await?.trim().parse::<f64>()? / 1e6,
    );
    let ours = shell.timed(&format!("sortie pull {image}")).await?;
    let theirs =
        format!("{podman:?} $flags --events-backend none pull -q --tls-verify=false {image}");
    shell.figures("pull", "podman", [ours, shell.timed(&theirs).await?]);
    Process::signal_all(&[registry.process], Signal::KILL);
    check(bench, &image, format!("set -- /data/*/*; [ $# = {count} ]")).await
}

/// Texts of words from a small list, which compress about as well as programs do.
fn write_files(top: &Path, count: u64) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word =
        || String::from_iter((0..random.usize(3..12)).map(|_| random.alphanumeric())) + " ";
    let words = Vec::from_iter((0..1500).map(|_| word()));
    for number in 0..count {
        let folder = top.join((number / 50).to_string());
        let bytes = FILE_BYTES[usize::from(number % LARGE_EVERY == 0)];
        let mut text = String::new();
        while text.len() < bytes {
            match random.u8(..8) {
                0 => text += &random.u32(..).to_string(),
                _ => text += &words[random.usize(..words.len())],
            }
        }
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(number.to_string()), text)?;
    }
    Ok(())
}
