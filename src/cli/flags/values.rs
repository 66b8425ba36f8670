//! Flag values that have parts. Each takes Docker's form where Docker has one.

use std::{fmt::Display, str::FromStr};

use crate::spec::{
    Collect, Device, Fetch, Mount, MountFrom, PortRange, Publish, Tmpfs, Ulimit, blueprint::IdMap,
};

type Parsed<T> = Result<T, String>;

fn part<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.trim().parse::<T>().map_err(|error| error.to_string())
}

/// `A:B`, where only `A` may have more colons.
pub fn pair<A: FromStr<Err: Display>, B: FromStr<Err: Display>>(text: &str) -> Parsed<(A, B)> {
    let (a, b) = text.rsplit_once(':').ok_or("the : is missing")?;
    Ok((part(a)?, part(b)?))
}

pub fn label(text: &str) -> Parsed<(String, String)> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    Ok((name.into(), value.into()))
}

pub fn network_arg(text: &str) -> Parsed<(String, serde_json::Value)> {
    let (capability, json) = text.split_once('=').ok_or("the = is missing")?;
    let value = part(json).map_err(|reason| format!("the value is not JSON: {reason}"))?;
    Ok((capability.into(), value))
}

pub fn port_ranges(text: &str) -> Parsed<Box<[PortRange]>> {
    let ranges = text.split(',').filter(|range| !range.trim().is_empty());
    ranges.map(part).collect()
}

/// Two ranges of one length stand for a mapping of each port.
pub fn publish(text: &str) -> Parsed<Box<[Publish]>> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let Some((outside, inside)) = ports.rsplit_once(':').filter(|_| ports.contains('-')) else {
        return Ok([part(text)?].into());
    };
    let (address, outside) = outside.split_at(outside.rfind(':').map_or(0, |at| at + 1));
    let [outside, inside] =
        [part::<PortRange>(outside)?, part(inside)?].map(|it| it.first..=it.last);
    if outside.len() != inside.len() {
        return Err("the two ranges differ in length".into());
    }
    let mapping = |(from, to)| part(&format!("{address}{from}:{to}/{protocol}"));
    outside.zip(inside).map(mapping).collect()
}

pub fn volume(text: &str) -> Parsed<Mount> {
    let (source, rest) = text.split_once(':').ok_or("the :TARGET is missing")?;
    let (target, options) = rest.split_once(':').unwrap_or((rest, "rw"));
    let mut mount = Mount {
        source: source.into(),
        target: target.into(),
        read_only: false,
        from: MountFrom::Host,
    };
    for option in options.split(',') {
        match option.trim() {
            "ro" | "readonly" => mount.read_only = true,
            "rw" => mount.read_only = false,
            "parent" => mount.from = MountFrom::Parent,
            other => return Err(format!("{other:?} is not ro, rw or parent")),
        }
    }
    Ok(mount)
}

pub fn tmpfs(text: &str) -> Parsed<Tmpfs> {
    let (target, options) = text.split_once(':').unwrap_or((text, ""));
    Ok(Tmpfs {
        target: target.into(),
        options: options.split_terminator(',').map(Into::into).collect(),
    })
}

pub fn device(text: &str) -> Parsed<Device> {
    let (source, target, permissions) = match text.split(':').collect::<Vec<_>>()[..] {
        [source] => (source, None, None),
        [source, target] if target.starts_with('/') => (source, Some(target), None),
        [source, permissions] => (source, None, Some(permissions)),
        [source, target, permissions] => (source, Some(target), Some(permissions)),
        _ => return Err("it has too many parts".into()),
    };
    Ok(Device {
        source: source.into(),
        target: target.map(Into::into),
        permissions: permissions.map(Into::into),
    })
}

/// Options are taken from the end while they are known, since a URL may have commas of its own.
pub fn fetch(text: &str) -> Parsed<Fetch> {
    let mut fetch = Fetch {
        url: text.into(),
        sha256: None,
        extract: false,
        to: None,
    };
    for option in text.rsplit(',').take(text.matches(',').count()) {
        match option.split_once('=') {
            None if option == "extract" => fetch.extract = true,
            Some(("sha256", sum)) => fetch.sha256 = Some(sum.into()),
            Some(("to", path)) => fetch.to = Some(path.into()),
            _ => break,
        }
        fetch.url.truncate(fetch.url.len() - option.len() - 1);
    }
    Ok(fetch)
}

pub fn collect(text: &str) -> Parsed<Collect> {
    let (text, most) = text
        .rsplit_once(",max=")
        .map_or((text, None), |(a, b)| (a, Some(b)));
    let (path, to) = text.split_once(':').ok_or("the :TO is missing")?;
    Ok(Collect {
        path: path.into(),
        to: to.into(),
        max_bytes: most.map(part).transpose()?,
    })
}

pub fn ulimit(text: &str) -> Parsed<(String, Ulimit)> {
    let (name, limits) = text.split_once('=').ok_or("the = is missing")?;
    let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
    let number = |text: &str| match text.trim() {
        "unlimited" => Ok(-1),
        number => part(number).map_err(|_| format!("{number:?} is not a number or unlimited")),
    };
    let (soft, hard) = (number(soft)?, number(hard)?);
    Ok((name.trim().to_lowercase(), Ulimit { soft, hard }))
}

pub fn id_map(text: &str) -> Parsed<IdMap> {
    match text
        .split(':')
        .map(part)
        .collect::<Parsed<Vec<u32>>>()
        .as_deref()
    {
        Ok(&[container, host, size]) => Ok(IdMap {
            container,
            host,
            size,
        }),
        _ => Err("write three numbers, such as 0:100000:65536".into()),
    }
}
