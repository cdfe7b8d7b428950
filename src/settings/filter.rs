//! NCCL's lists of device and interface names.

const LONGEST_NAME: usize = 63;

/// `[^][=]name[:port[:rail[:plane]]],...`: `^` excludes, `=` asks for whole names, and otherwise a name is a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameFilter {
    pub excludes: bool,
    pub exact: bool,
    pub items: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub name: String,
    pub port: Option<u64>,
    pub rail: Option<u16>,
    pub plane: Option<u16>,
}

impl NameFilter {
    /// Also returns what is doubtful about the text, if anything.
    pub fn parse(text: &str) -> (Self, Option<String>) {
        let after_caret = text.strip_prefix('^').map(str::trim_start);
        let text = after_caret.unwrap_or(text);
        let after_equals = text.strip_prefix('=');
        let mut doubt = None;
        let mut items = Vec::new();
        for item in after_equals.unwrap_or(text).split(',') {
            let mut fields = item.split(':').map(str::trim);
            let name = fields.next().unwrap_or_default().to_owned();
            let port = fields
                .next()
                .filter(|port| !port.is_empty() && *port != "-1")
                .map(|port| {
                    port.parse::<u8>().map(u64::from).unwrap_or_else(|_| {
                        doubt = Some(format!(
                            "{port:?} is no port number, so {name:?} matches nothing"
                        ));
                        u64::MAX
                    })
                });
            let mut id = || {
                let text = fields
                    .next()
                    .filter(|text| !text.is_empty() && *text != "-1")?;
                let id = text
                    .parse::<i16>()
                    .ok()
                    .and_then(|id| u16::try_from(id).ok());
                if id.is_none() {
                    doubt = Some(format!(
                        "{text:?} is no rail or plane number, and is ignored"
                    ));
                }
                id
            };
            let (rail, plane) = (id(), id());
            if name.len() > LONGEST_NAME {
                doubt = Some(format!(
                    "no name has more than {LONGEST_NAME} characters, so that item matches nothing"
                ));
            }
            if name.is_empty() {
                doubt = Some("an item without a name is skipped".into());
            } else {
                items.push(Item {
                    name,
                    port,
                    rail,
                    plane,
                });
            }
        }
        (
            Self {
                excludes: after_caret.is_some(),
                exact: after_equals.is_some(),
                items,
            },
            doubt,
        )
    }

    /// `port` is `None` for things that have no ports.
    pub fn item_matches(&self, item: &Item, name: &str, port: Option<u8>) -> bool {
        let named = if self.exact {
            name == item.name
        } else {
            name.starts_with(&item.name)
        };
        named
            && item
                .port
                .zip(port)
                .is_none_or(|(wanted, port)| wanted == u64::from(port))
    }

    pub fn matching_item(&self, name: &str, port: Option<u8>) -> Option<&Item> {
        self.items
            .iter()
            .find(|item| self.item_matches(item, name, port))
    }

    pub fn admits(&self, name: &str, port: Option<u8>) -> bool {
        self.items.is_empty() || self.excludes != self.matching_item(name, port).is_some()
    }
}
