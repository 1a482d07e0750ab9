"""Credentials that their own form gives away: vendors' keys, JSON web tokens and private keys."""

from tlstore.model.redaction.rule import Rule

_URL64 = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"
_BASE64 = "[A-Za-z0-9+/=]"
# JSON may escape a slash.
_BASE64_OR_URL64 = r"(?:[A-Za-z0-9+/=_-]|\\{1,4}+/)"
_DOTTED_PARTS = rf"(?:\.{_URL64}++)*+"
# Sample keys in documentation: "your-key-here", or a row of x's.
_NOT_A_SAMPLE = r"(?!(?:[a-z0-9]{1,12}[-_]){0,3}(?i:your[-_]|x{12}))"
# Words joined by dashes or underscores have no capital and no digit this early.
_NOT_WORDS = r"(?=[a-z_-]{0,60}+[A-Z0-9])"

_KEY_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
# Between the lines of a key: line numbers, diff marks, armour headers, escapes, or quotes in source code.
_KEY_GAP = (
    r'(?:[^"\\-]|\\{1,4}+(?:[nrt/]|u[0-9a-fA-F]{4})|-(?!----)'
    rf'|"[\s+]{{0,40}}+"|",\s{{0,40}}+"(?={_BASE64}{{40,100}}+(?:\\n)?"\s{{0,40}}+[,\]]))'
)
_PRIVATE_KEY = (
    rf"{_KEY_LABEL}(?:(?:{_KEY_GAP}{{0,200}}?{_BASE64}{{32,}}+)++"
    rf"(?:{_KEY_GAP}{{0,200}}+-----END {_KEY_LABEL}|(?:\r?\n|\\n){_BASE64}{{8,}}+)?"
    rf"| ?(?:{_BASE64}|(?:[\r\n]|\\{{1,4}}+[nr])[ \t]{{0,40}}+){{4,300}}+ ?-----END {_KEY_LABEL})"
)


def _key(prefixes: str, body: str) -> Rule:
    """A key that starts with one of some prefixes. Its body must be able to match within 130 characters."""
    return Rule(tuple(prefixes.split()), _NOT_A_SAMPLE + body, r"[A-Za-z0-9+/=_.\\-]{0,130}+")


FORMATS = (
    # OpenAI, Anthropic, OpenRouter, DeepSeek and Langfuse; the last two choices are for LiteLLM.
    _key(
        "sk-",
        rf"(?=(?:ant|proj|svcacct|admin|live|test)-{_URL64}{{16}}|lf-[0-9a-f]{{8}}-|(?:[a-z0-9]{{1,12}}-){{0,3}}"
        rf"{_ALNUM}{{20}}|(?={_URL64}{{22}})(?:[a-z0-9_-]{{0,21}}+[A-Z]|.{{21}}[gw](?!{_URL64}))){_URL64}++",
    ),
    # GitHub, Hugging Face, Groq, npm, Replicate, Linear, Notion, Prefect, Doppler
    _key("ghp_ gho_ ghu_ ghs_ ghr_ hf_ api_org_ gsk_ npm_ r8_ lin_api_ ntn_ pnu_ dp.pt.", _ALNUM + "{30,}+"),
    # xAI, Perplexity, Stripe
    _key("xai- pplx- sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_", _ALNUM + "{20,}+"),
    # Databricks, DigitalOcean, Shopify, Pulumi, RubyGems, Sentry, Postman, Brevo
    _key(
        "dapi dop_v1_ doo_v1_ dor_v1_ shpat_ shpca_ shppa_ shpss_ pul- rubygems_ sntryu_ PMAK- xkeysib-",
        f"[0-9a-f]{{24}}{_URL64}{{8,}}+",
    ),
    # GitHub, Slack, PyPI, LangSmith, Google, Tavily, NVIDIA, Heroku, Grafana, Fly.io, age
    _key(
        "github_pat_ xoxb- xoxp- xoxa- xoxr- xoxs- xoxo- xoxe- xoxe.xoxb- xoxe.xoxp- xapp- xwfp- pypi-AgE lsv2_ "
        "GOCSPX- tvly- nvapi- HRKU- glsa_ fo1_ AGE-SECRET-KEY-1",
        f"{_NOT_WORDS}{_URL64}{{20,}}+",
    ),
    # GitLab and PlanetScale
    _key(
        "glpat- gldt- glrt- glcbt- glptt- gloas- glagent- glsoat- glft- glffct- glimt- GR1348941 "
        "pscale_tkn_ pscale_pw_ pscale_oauth_",
        f"{_URL64}{{20,}}+{_DOTTED_PARTS}",
    ),
    # Google: API keys, Gemini keys and access tokens
    _key("AIza", _URL64 + "{35,}+"),
    _key("AQ.", f"{_NOT_WORDS}{_URL64}{{30,}}+{_DOTTED_PARTS}"),
    _key("ya29.", rf"(?:[a-z]\.)?{_URL64}{{20,}}+{_DOTTED_PARTS}"),
    # Vault and SendGrid
    _key("hvs. hvb.", _URL64 + "{80,}+"),
    _key("SG.", rf"{_URL64}{{22}}\.{_URL64}{{43,}}+"),
    # Webhook signing secrets: Stripe's are letters and digits, and those of Standard Webhooks are base64.
    _key("whsec_", f"{_NOT_WORDS.replace('A-Z', '+/A-Z')}{_BASE64_OR_URL64}{{20,}}+"),
    # Grafana Cloud
    _key("glc_", _BASE64 + "{32,}+"),
    # Bedrock, Atlassian, Sentry, 1Password, Fly.io
    _key("ABSK bedrock-api-key- ATATT3 sntrys_ ops_eyJ fm1a_ fm1r_ fm2_", _BASE64_OR_URL64 + "{80,}+"),
    # AWS access key ids
    _key("AKIA ASIA ABIA ACCA", f"[A-Z0-9]{{16}}(?!{_ALNUM})"),
    # Slack and Discord webhooks: only the path is secret.
    _key(
        "hooks.slack.com/services/ hooks.slack.com/workflows/ hooks.slack.com/triggers/ "
        "discord.com/api/webhooks/ discordapp.com/api/webhooks/",
        f"((?:[A-Z0-9]{{6,24}}+/){{1,3}}+{_URL64}{{20,}}+)",
    ),
    # Telegram bots
    Rule((":AA",), f"{_URL64}{{32,33}}+(?!{_URL64})", _URL64 + "{0,33}+", starts_word=False, digits_before=True),
    # JSON web tokens
    Rule(("eyJ",), rf"{_URL64}{{8,512}}+\.eyJ{_URL64}{{8,}}+(?:\.{_URL64}*+)?", "[A-Za-z0-9_.-]{0,530}+"),
    Rule(
        ("-----BEGIN ",),
        _PRIVATE_KEY,
        r"(?:(?!-----END [^-]{0,40}-----)[\s\S]){0,600}+",
        starts_word=False,
        slack=600,
    ),
)
