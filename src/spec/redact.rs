//! A status without its secrets, for the places that people publish.

use std::{borrow::Cow, sync::Arc};

use super::{Content, Status};

const HIDDEN: &str = "***";

impl Status {
    /// With the values of `env`, the bytes of `files`, and the credentials and queries of URLs, replaced by `***`.
    pub fn redacted(&self) -> Cow<'_, Self> {
        let has_secret = |url: &str| redact_url(url) != url;
        if self.spec.env.is_empty()
            && self.spec.files.is_empty()
            && !self.spec.fetch.iter().any(|it| has_secret(&it.url))
        {
            return Cow::Borrowed(self);
        }
        let mut status = self.clone();
        let spec = Arc::make_mut(&mut status.spec);
        (spec.env.values_mut()).for_each(|value| *value = HIDDEN.into());
        for file in spec
            .files
            .iter_mut()
            .filter(|it| it.content.inline().is_ok())
        {
            file.content = Content::Text(HIDDEN.into());
        }
        for fetch in &mut spec.fetch {
            fetch.url = redact_url(&fetch.url);
        }
        Cow::Owned(status)
    }
}

/// A token may stand in place of the user, and a signed URL has its signature in the query.
fn redact_url(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.into();
    };
    // People leave a `/`, `?` or `#` in a password unescaped. It is no less secret for that.
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let is_port = |text: &str| text.parse::<u16>().is_ok() || text.ends_with(']');
    let is_cut = authority
        .rsplit_once(':')
        .is_some_and(|(_, it)| !is_port(it));
    let at = match authority.rfind('@') {
        None if is_cut => rest.rfind('@'),
        at => at,
    };
    let (user, rest) = at.map_or(("", rest), |at| (HIDDEN, &rest[at..]));
    match rest.split_once('?') {
        Some((path, _)) => format!("{scheme}://{user}{path}?{HIDDEN}"),
        None => format!("{scheme}://{user}{rest}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_host_and_path_only() {
        for (url, expected) in [
            ("https://me:pw@h:8/a?sig=1", "https://***@h:8/a?***"),
            ("https://token@h", "https://***@h"),
            ("http://me:p@w@h/a", "http://***@h/a"),
            ("http://me:p/w#?@h/a", "http://***@h/a"),
            ("http://h:80/@scope/a", "http://h:80/@scope/a"),
            ("http://[::1]/a@1", "http://[::1]/a@1"),
            ("/a:b@c?d", "/a:b@c?d"),
        ] {
            assert_eq!(redact_url(url), expected);
        }
    }
}
