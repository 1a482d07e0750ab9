"""Credentials of every format that masking knows, generated at run time, and the places that they turn up in."""

import base64
import json
import re
import string

ALNUM = string.ascii_letters + string.digits
ALPHABETS = {
    "a": ALNUM,
    "u": ALNUM + "_-",
    "b": ALNUM + "+/",
    "h": "0123456789abcdef",
    "d": string.digits,
    "C": string.ascii_uppercase + string.digits,
    "l": string.ascii_letters,
    "p": ALNUM + "!@#$%^&*_+-=.?~",
}


def generate(shape, random):
    """A string of a shape: `{a20}` stands for 20 characters of alphabet "a", and `{B32}` for 32 bytes in base64."""

    def fill(slot):
        kind, size = slot[1], int(slot[2])
        if kind == "B":
            return base64.b64encode(random.randbytes(size)).decode()
        if kind == "U":
            return base64.urlsafe_b64encode(random.randbytes(size)).decode().rstrip("=")
        return "".join(random.choices(ALPHABETS[kind], k=size))

    return re.sub(r"\{(\w)(\d+)\}", fill, shape)


def _each(prefixes, body):
    return [prefix + body for prefix in prefixes.split()]


_UUID = "{h8}-{h4}-{h4}-{h4}-{h12}"
_PEM_EDGE = "-----{} PRIVATE" + " KEY-----"
# What precedes a `|` is public, and stays.
FORMATS = {
    "OpenAI": ["sk-{a48}", *_each("sk-proj- sk-svcacct- sk-admin-", "{u156}")],
    "Anthropic": _each("sk-ant-api03- sk-ant-admin01- sk-ant-oat01-", "{u93}AA"),
    "OpenRouter": ["sk-or-v1-{h64}"],
    "DeepSeek": ["sk-{h32}"],
    "LiteLLM": ["sk-{U16}"],
    "Langfuse": ["sk-lf-" + _UUID],
    "Google": ["AIza{u35}", "AQ.Ab8{u47}", "ya29.a0{u160}", "ya29.c.c0{u300}", "GOCSPX-{u28}"],
    "Bedrock": ["ABSK{B94}", "bedrock-api-key-{B700}"],
    "AWS": _each("AKIA ASIA ABIA ACCA", "{C16}"),
    "xAI": ["xai-{a80}"],
    "Groq": ["gsk_{a52}"],
    "Perplexity": ["pplx-{a48}"],
    "Replicate": ["r8_{a37}"],
    "Hugging Face": _each("hf_ api_org_", "{l34}"),
    "NVIDIA": ["nvapi-{u64}"],
    "Tavily": _each("tvly- tvly-dev-", "{a32}"),
    "LangSmith": ["lsv2_pt_{h32}_{h10}"],
    "GitHub": [*_each("ghp_ gho_ ghu_ ghs_ ghr_", "{a36}"), "github_pat_{a22}_{a59}"],
    "GitLab": [
        *_each("glpat- gldt- glrt- glsoat- glft- glffct- GR1348941", "{u20}"),
        *("glpat-{u40}.01.{h9}", "glcbt-{a2}_{u20}", "glptt-{h40}", "gloas-{u64}", "glagent-{u50}", "glimt-{u25}"),
    ],
    "npm": ["npm_{a36}"],
    "PyPI": ["pypi-AgE{u170}"],
    "RubyGems": ["rubygems_{h48}"],
    "Slack": [
        *("xoxb-{d12}-{d13}-{a24}", "xoxp-{d12}-{d12}-{d13}-{h32}", "xapp-1-{C11}-{d13}-{h64}", "xoxe-1-{C146}"),
        *_each("xoxe.xoxb- xoxe.xoxp-", "1-{C164}"),
        *_each("xoxa- xoxr- xwfp-", "2-{a40}"),
        *_each("xoxs- xoxo-", "{d10}-{d10}-{d12}-{h32}"),
        "https://hooks.slack.com/services/|T{C10}/B{C10}/{a24}",
        "https://hooks.slack.com/workflows/|T{C10}/A{C10}/{d18}/{a24}",
        "https://hooks.slack.com/triggers/|T{C10}/{d13}/{h32}",
    ],
    "Discord": _each("https://discord.com https://discordapp.com", "/api/webhooks/|{d19}/{u68}"),
    "Telegram": ["{d10}:AA{u33}", "https://api.telegram.org/bot|{d9}:AA{u33}"],
    "Stripe": [*_each("sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_", "{a99}"), "whsec_{a32}"],
    "Standard Webhooks": ["whsec_{B24}", "whsec_{B32}"],
    "Shopify": _each("shpat_ shpca_ shppa_ shpss_", "{h32}"),
    "SendGrid": ["SG.{u22}.{u43}"],
    "Brevo": ["xkeysib-{h64}-{a16}"],
    "Atlassian": ["ATATT3{u177}={C8}"],
    "Linear": ["lin_api_{a40}"],
    "Notion": ["ntn_{d11}{a35}"],
    "Postman": ["PMAK-{h24}-{h34}"],
    "Sentry": ["sntryu_{h64}", "sntrys_{B100}_{b43}"],
    "Grafana": ["glc_{B100}", "glsa_{a32}_{h8}"],
    "Databricks": ["dapi{h32}", "dapi{h32}-2"],
    "DigitalOcean": _each("dop_v1_ doo_v1_ dor_v1_", "{h64}"),
    "Fly.io": ["fo1_{u43}", *_each("fm1a_ fm1r_ fm2_", "{B200}")],
    "Heroku": ["HRKU-AA{u58}"],
    "PlanetScale": _each("pscale_tkn_ pscale_pw_ pscale_oauth_", "{u43}"),
    "Prefect": ["pnu_{a36}"],
    "Pulumi": ["pul-{h40}"],
    "Doppler": ["dp.pt.{a43}"],
    "Vault": ["hvs.{u95}", "hvb.{u140}"],
    "1Password": ["ops_eyJ{B400}"],
    "age": ["AGE-SECRET-KEY-1{C58}"],
    "JSON web tokens": ["eyJ{u33}.eyJ{u120}.{u43}"],
    "PEM private keys": ["\n".join([_PEM_EDGE.format("BEGIN"), *["{b64}"] * 4, "{B20}", _PEM_EDGE.format("END")])],
}

# Places that say nothing of what they hold: `§` stands for the key.
UNNAMED = [
    "§",
    "my key is §.",
    "use `§` or (§), then",
    'client = Client("§")',
    "first line\n§\nlast line",
    "| prod | § |",
    "https://example.com/?q=§&page=2",
    "密钥是§。",
    "\x1b[32m§\x1b[0m",
    "\x1b[2K\x1b[1G§",
]

# Places that name a secret. Any value counts here, unless it is a placeholder.
NAMED = [
    "export OPENAI_API_KEY=§\n",
    "DB_PASSWORD=§ ./run",
    "JWT_SECRET=§\nPORT=80",
    "CMS_TOKEN=§",
    "SMTP_PASS=§",
    "spring.datasource.password=§\n",
    "db:\n  password: §\n  host: db\n",
    "[default]\naws_secret_access_key = §\n",
    "Server=db;User Id=sa;Password=§;Encrypt=true",
    "Driver=x;Uid=sa;Pwd=§;",
    "https://example.com/cb?access_token=§&state=1",
    "x-goog-api-key: §\r\n",
    "**Password:** §\n",
    "- name: DB_PASSWORD\n  value: §\n",
    "login --password=§ --verbose",
    "login --api-key § --verbose",
    "curl -s -u admin:§ https://example.com",
    "mysql -u root -p§ shop",
    "sshpass -p § ssh host",
    "docker login -u me -p § example.com",
    "redis-cli -h db -a § ping",
    "sqlcmd -U sa -P § -Q x",
    "\x1b[01;31m\x1b[KAPI_KEY\x1b[m\x1b[K=§\n",
]
# These also take values with spaces.
QUOTED = [
    'password = "§"',
    "PASSWORD='§' ./run",
    'Client(api_key="§", retries=2)',
    '{"clientSecret": "§", "n": 1}',
    "{'db_passwd': '§'}",
    'os.environ["API_KEY"] = "§"',
    'secret_key: str = "§"',
    "'password' => '§',",
    'apiKey := "§"',
    "<password>§</password>",
    '{"name": "API_TOKEN", "value": "§"}',
    '<add key="Password" value="§" />',
    '["--password", "§"]',
    "curl --user 'admin:§' https://example.com",
    "CREATE USER app WITH PASSWORD '§';",
]
# Here a value must look generated, or be made of a token's characters.
TOKEN_ONLY = [
    "token: §\n",
    '{"secret": "§"}',
    "STRIPE_KEY=§",
    "https://example.com/maps?key=§&z=1",
    "AccountName=a;AccountKey=§;EndpointSuffix=x",
    "//registry.example.com/:_authToken=§",
    "vault login --token §",
    "aws configure set aws_secret_access_key §",
    "curl -H 'Authorization: Bearer §' https://example.com",
    "Authorization: Basic §\n",
    "Authorization: §\n",
]
URLS = ["postgres://app:§@db:5432/main"]

TOKENS = ["{h32}", "{a32}", "{U32}", "{B30}", _UUID, "{a12}.{a24}"]
PASSWORDS = ["{a12}", "{p16}", "Summer{d4}!", "hunter{d2}"]
PHRASES = ["correct horse battery {a6}", "blue.river.stone.{d2}", "my dog ate {d2} socks"]

# How a text may be wrapped before masking sees it, and how to unwrap it afterwards.
ENCODINGS = {
    "plain": (str, str),
    "JSON": (lambda text: json.dumps([text, 1]), lambda text: json.loads(text)[0]),
    "JSON in JSON": (lambda text: json.dumps(json.dumps([text])), lambda text: json.loads(json.loads(text))[0]),
}


def cases(random, count):
    """`count` rounds of (group, text, what masking must leave): each shape in each place that can hold it."""
    shapes = [shape for listed in FORMATS.values() for shape in listed]
    # A webhook's URL and a key of several lines are not one word.
    words = [shape for shape in shapes if "|" not in shape and "\n" not in shape]
    groups = {
        "keys with no name": (shapes, UNNAMED),
        "keys under a name": (words, NAMED + QUOTED + TOKEN_ONLY),
        "other tokens under a name": (TOKENS, NAMED + QUOTED + TOKEN_ONLY),
        "passwords under a name": (PASSWORDS, NAMED + QUOTED),
        "passphrases in quotes": (PHRASES, QUOTED),
        "passwords in a URL": (["{a12}", "{h32}", "{U32}", "Summer{d4}!"], URLS),
    }
    for group, (listed, places) in groups.items():
        for shape in listed * count:
            for place in places:
                public, _, secret = generate(shape, random).rpartition("|")
                yield group, place.replace("§", public + secret), place.replace("§", public + "[REDACTED]")
