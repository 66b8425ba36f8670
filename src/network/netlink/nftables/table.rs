//! Tables that sortie writes whole.

use std::io;

use netlink_packet_core::{Emitable, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_netfilter::nftables::{self as nft, NfTablesMessage as Message};

use super::{Family, HEADER_BYTES, Hook, Map, Netfilter, Rule};

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_OWNER: u16 = 7;

pub struct Table {
    family: Family,
    name: String,
    /// Its maps and chains.
    parts: Vec<Message>,
    /// Each with the name of its chain.
    rules: Vec<(&'static str, Rule)>,
}

fn named(name: &str) -> nft::TableMessage {
    nft::TableMessage {
        attributes: vec![nft::TableAttribute::Name(name.into())],
    }
}

impl Table {
    pub fn new(family: Family, name: &str) -> Self {
        Self {
            family,
            name: name.into(),
            parts: Vec::new(),
            rules: Vec::new(),
        }
    }

    pub fn map(mut self, map: Map) -> Self {
        self.parts
            .push(map.declaration(self.parts.len() as u32 + 1));
        self
    }

    /// `kind` is `filter` or `nat`.
    pub fn chain(
        mut self,
        name: &'static str,
        (kind, hook, priority): (&str, Hook, i32),
        rules: impl IntoIterator<Item = Rule>,
    ) -> Self {
        use nft::ChainAttribute as Chain;
        let hook = vec![
            nft::Hook::Number(nft::HookNumber::Inet(hook)),
            nft::Hook::Priority(priority as u32),
        ];
        let attributes = vec![
            Chain::Table(self.name.clone()),
            Chain::Name(name.into()),
            Chain::Type(kind.into()),
            Chain::Hook(hook),
        ];
        self.parts
            .push(Message::NewChain(nft::ChainMessage { attributes }));
        self.rules
            .extend(rules.into_iter().map(|rule| (name, rule)));
        self
    }

    /// The comment of its first rule. It tells these rules from those of another release, or of a
    /// saved ruleset.
    fn checksum(&self) -> String {
        let mut sum = crc32fast::Hasher::new();
        for (_, Rule(expressions)) in &self.rules {
            let mut bytes = vec![0; expressions.as_slice().buffer_len()];
            expressions.as_slice().emit(&mut bytes);
            sum.update(&bytes);
        }
        format!("sortie {:08x}", sum.finalize())
    }
}

impl Netfilter {
    /// Makes the table, or replaces its rules if they are others. The entries of its maps stay.
    pub fn ensure(&self, table: Table) -> io::Result<()> {
        let checksum = table.checksum();
        let found = self.rules(table.family, &table.name, None)?;
        if found.len() == table.rules.len() && found.iter().any(|rule| rule.comment == checksum) {
            return Ok(());
        }
        let mut changes = vec![(Message::NewTable(named(&table.name)), NLM_F_CREATE)];
        let attributes = vec![nft::RuleAttribute::Table(table.name.clone())];
        changes.push((Message::DeleteRule(nft::RuleMessage { attributes }), 0));
        changes.extend(table.parts.into_iter().map(|part| (part, NLM_F_CREATE)));
        let mut comment = Some(checksum.as_str());
        for (chain, rule) in table.rules {
            let attributes = rule.attributes(&table.name, chain, comment.take());
            changes.push((
                Message::NewRule(nft::RuleMessage { attributes }),
                NLM_F_CREATE | NLM_F_APPEND,
            ));
        }
        self.commit(table.family, changes)
    }

    /// Gone means done.
    pub fn remove_table(&self, family: Family, name: &str) -> io::Result<()> {
        // A transaction that fails takes far longer than a look.
        let found = self.ask(family, Message::GetTable(named(name)), 0)?;
        self.commit(
            family,
            found.iter().map(|_| (Message::DeleteTable(named(name)), 0)),
        )
    }

    pub fn tables(&self, family: Family) -> io::Result<Vec<String>> {
        let all = Message::GetTable(nft::TableMessage {
            attributes: Vec::new(),
        });
        let tables = self.ask(family, all, NLM_F_DUMP)?.into_iter();
        Ok(tables
            .map(|table| table.attributes(HEADER_BYTES).get(NFTA_TABLE_NAME).text())
            .collect())
    }

    /// Whether only the program that has made the table may change it.
    pub fn has_owner(&self, family: Family, table: &str) -> io::Result<bool> {
        let found = self.ask(family, Message::GetTable(named(table)), 0)?;
        Ok(found.iter().any(|table| {
            !table
                .attributes(HEADER_BYTES)
                .get(NFTA_TABLE_OWNER)
                .0
                .is_empty()
        }))
    }
}
