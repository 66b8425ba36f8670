//! Reads the chains and rules that the host has, whoever has made them, and edits one chain.

use std::io;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_netfilter::nftables::{
    ChainMessage, NfTablesMessage as Message, RuleAttribute, RuleMessage,
};

use super::{Answer, Family, HEADER_BYTES, Netfilter, Rule, Value, read_comment};

const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
/// Of a `match` or a `target`, which are the extensions of iptables.
const NFTA_EXTENSION_NAME: u16 = 1;

pub struct Chain {
    pub family: Family,
    pub table: String,
    pub name: String,
    /// Its policy is `drop`.
    pub drops: bool,
}

#[derive(Default, PartialEq)]
pub enum Action {
    #[default]
    Other,
    Accept,
    /// `drop` or `reject`.
    Refuse,
    /// `jump` or `goto`, to this chain.
    Jump(String),
}

/// What matters of a rule that was found.
#[derive(Default)]
pub struct Listed {
    pub handle: u64,
    pub comment: String,
    /// The kinds of the expressions that can keep a packet from its action. An extension has its own name.
    pub matches: Vec<String>,
    /// The values that it compares with, as text. Among them are the names of interfaces.
    pub compared: Vec<String>,
    pub action: Action,
}

fn number(value: Value) -> Option<i32> {
    value.bytes().map(i32::from_be_bytes)
}

impl Chain {
    fn on_forward_hook(answer: &Answer) -> Option<Self> {
        let family = Family::from(*answer.payload().first()?);
        let chain = answer.attributes(HEADER_BYTES);
        let hook = number(chain.get(NFTA_CHAIN_HOOK).get(NFTA_HOOK_HOOKNUM))?;
        let is_of_ip = matches!(family, Family::Inet | Family::IPv4 | Family::IPv6);
        (is_of_ip && hook == libc::NF_INET_FORWARD).then(|| Self {
            family,
            table: chain.get(NFTA_CHAIN_TABLE).text(),
            name: chain.get(NFTA_CHAIN_NAME).text(),
            drops: number(chain.get(NFTA_CHAIN_POLICY)) == Some(libc::NF_DROP),
        })
    }
}

impl Action {
    fn of(verdict: Value) -> Self {
        match number(verdict.get(NFTA_VERDICT_CODE)) {
            Some(libc::NF_ACCEPT) => Self::Accept,
            Some(libc::NF_DROP) => Self::Refuse,
            Some(libc::NFT_JUMP | libc::NFT_GOTO) => {
                Self::Jump(verdict.get(NFTA_VERDICT_CHAIN).text())
            }
            _ => Self::Other,
        }
    }
}

impl Listed {
    fn of(answer: &Answer) -> Self {
        let attributes = answer.attributes(HEADER_BYTES);
        let mut rule = Self {
            handle: attributes
                .get(NFTA_RULE_HANDLE)
                .bytes()
                .map_or(0, u64::from_be_bytes),
            comment: read_comment(attributes.get(NFTA_RULE_USERDATA)),
            ..Self::default()
        };
        for expression in attributes.get(NFTA_RULE_EXPRESSIONS).items() {
            let data = expression.get(NFTA_EXPR_DATA);
            let mut kind = expression.get(NFTA_EXPR_NAME).text();
            if kind == "match" || kind == "target" {
                kind = data.get(NFTA_EXTENSION_NAME).text();
            }
            if kind == "cmp" {
                rule.compared
                    .push(data.get(NFTA_CMP_DATA).get(NFTA_DATA_VALUE).text());
            }
            match kind.as_str() {
                "comment" | "counter" | "log" => {}
                "reject" | "REJECT" => rule.action = Action::Refuse,
                "immediate" => {
                    rule.action = Action::of(data.get(NFTA_IMMEDIATE_DATA).get(NFTA_DATA_VERDICT))
                }
                _ => rule.matches.push(kind),
            }
        }
        rule
    }
}

impl Netfilter {
    /// Those that a routed packet has to pass.
    pub fn forward_chains(&self) -> io::Result<Vec<Chain>> {
        let all = Message::GetChain(ChainMessage {
            attributes: Vec::new(),
        });
        let chains = self.ask(Family::Unspec, all, NLM_F_DUMP)?;
        Ok(chains.iter().filter_map(Chain::on_forward_hook).collect())
    }

    /// Those of one chain, or else of the whole table.
    pub fn rules(
        &self,
        family: Family,
        table: &str,
        chain: Option<&str>,
    ) -> io::Result<Vec<Listed>> {
        let mut attributes = vec![RuleAttribute::Table(table.into())];
        attributes.extend(chain.map(|chain| RuleAttribute::Chain(chain.into())));
        let rules = self.ask(
            family,
            Message::GetRule(RuleMessage { attributes }),
            NLM_F_DUMP,
        )?;
        Ok(rules.iter().map(Listed::of).collect())
    }

    /// In one step, removes the rules with the handles `old` and adds `new` with their comment. These go
    /// `before` the rule with that handle, or else to the end.
    pub fn edit(
        &self,
        chain: &Chain,
        old: &[u64],
        (new, comment): (Vec<Rule>, &str),
        before: Option<u64>,
    ) -> io::Result<()> {
        let removals = old.iter().map(|handle| {
            let attributes = vec![
                RuleAttribute::Table(chain.table.clone()),
                RuleAttribute::Chain(chain.name.clone()),
                RuleAttribute::Handle(*handle),
            ];
            (Message::DeleteRule(RuleMessage { attributes }), 0)
        });
        let additions = new.into_iter().map(|rule| {
            let mut attributes = rule.attributes(&chain.table, &chain.name, Some(comment));
            attributes.extend(before.map(RuleAttribute::Position));
            let place = if before.is_some() { 0 } else { NLM_F_APPEND };
            (
                Message::NewRule(RuleMessage { attributes }),
                NLM_F_CREATE | place,
            )
        });
        self.commit(chain.family, removals.chain(additions))
    }
}
