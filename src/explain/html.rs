//! An explanation as one page that needs no other file. Its script draws the explanation's JSON.

use anyhow::Result;

use super::Explanation;

impl Explanation {
    pub fn to_html(&self) -> Result<String> {
        // Only `<` can end or confuse a script element, and in JSON it occurs only within strings.
        let json = serde_json::to_string(self)?.replace('<', "\\u003c");
        Ok(format!(
            include_str!("page/page.html"),
            style = include_str!("page/page.css"),
            script = include_str!("page/page.js"),
            json = json,
        ))
    }
}
