"""Writes a table of joins as the Go template of a Modelfile."""

import json
import re

from swift.pipelines.export.ollama.joins import Joins

_NO_THINKING = "/no_think"

_CHAT = """\
{{- $last := "start" }}{{ $mode := "" }}{{ $system := DEFAULT_SYSTEM }}{{ $systemAt := 0 }}
IF_THINKS {{- if and .IsThinkSet (not .Think) }}{{ $mode = NO_THINKING }}{{ end }}
{{- range $i, $_ := .Messages }}
  {{- if and (eq $i 0) (eq .Role "system") }}{{ $system = .Content }}{{ end }}
IF_LAST   {{- if eq .Role "user" }}{{ $systemAt = $i }}{{ end }}
{{- end }}
{{- range $i, $_ := .Messages }}
  {{- if and $system (eq $i $systemAt) }}PIECE("system"){{ template "SYSTEM_TEXT" $system }}{{ end }}
IF_TOOLS   {{- if eq $i 0 }}{{ range $.Tools }}PIECE("offer"){{ template "offer" .Function }}{{ end }}{{ end }}
  {{- if and (or $i (ne .Role "system")) (or .Content (not .ToolCalls)) }}
    {{- template "join" print $last ">" .Role $mode }}{{ $last = .Role }}
    {{- if eq .Role TRIMMED }}{{ template "trim" .Content }}{{ else }}{{ .Content }}{{ end }}
  {{- end }}
IF_TOOLS   {{- range .ToolCalls }}PIECE("name"){{ .Function.Name }}
IF_TOOLS     PIECE("arguments"){{ template "json" .Function.Arguments }}
IF_TOOLS   {{- end }}
IF_THINKS   {{- if false }}THINK_OPEN{{ .Thinking }}THINK_CLOSE{{ end }}
{{- end }}
{{- template "join" print $last ">end" $mode }}
{{- define "join" }}
JOINS
{{- end }}
{{- define "text" }}{{ . }}{{ end }}
{{- define "trim" }}{{ $from := -1 }}{{ $to := 0 }}{{ $inWord := false }}
  {{- range $i := len . }}
    {{- if $inWord }}{{ $to = $i }}{{ end }}{{ $inWord = gt (index $ $i) 32 }}
    {{- if and $inWord (lt $from 0) }}{{ $from = $i }}{{ end }}
  {{- end }}
  {{- if $inWord }}{{ slice . $from }}{{ else if $to }}{{ slice . $from $to }}{{ end }}
{{- end }}
"""
# Ollama finds the markers of calls and of reasoning by reading the template, so they stand in branches that never run.
_CALL_MARKER = "{{- if and false .ToolCalls }}MARKER{{ end }}\n"
# Go writes JSON without spaces, and Ollama puts `required` before `properties`. Models were trained on Python's form.
_TOOLS = r"""{{- define "offer" }}{{ `{"type": "function", "function": {"name": ` }}{{ json .Name }}
  {{- `, "description": ` }}{{ json .Description }}{{ `, "parameters": {"type": ` }}{{ json .Parameters.Type }}
  {{- `, "properties": ` }}{{ template "json" .Parameters.Properties }}
  {{- with .Parameters.Required }}{{ `, "required": ` }}{{ template "json" . }}{{ end }}{{ "}}}" }}
{{- end }}
{{- define "json" }}{{ $text := json . }}{{ $from := 0 }}
  {{- $quoted := false }}{{ $escaped := false }}{{ $gap := false }}
  {{- range $i := len $text }}{{ $byte := index $text $i }}
    {{- if $gap }}{{ slice $text $from $i }}{{ " " }}{{ $from = $i }}{{ end }}
    {{- if and (eq $byte '"') (not $escaped) }}{{ $quoted = not $quoted }}{{ end }}
    {{- $escaped = and (eq $byte '\\') (not $escaped) }}{{ $gap = and (not $quoted) (eq $byte ',' ':') }}
  {{- end }}{{ slice $text $from }}
{{- end }}
"""
_PIECE = r'{{- template "join" print $last ">\1" $mode }}{{ $last = "\1" }}'


def go_template(
    joins: Joins, system: str, call_marker: str = "", thinking: tuple[Joins, str, str] | None = None
) -> str:
    """`thinking` holds the joins of a request that turns reasoning off, and the markers around reasoning."""
    table, (without, opening, closing) = dict(joins.table), thinking or (joins, "", "")
    switches = without.table != joins.table
    if switches:
        table |= {key + _NO_THINKING: text for key, text in (joins.table | without.table).items()}
    wanted = {"IF_THINKS": thinking, "IF_LAST": joins.system_goes_last, "IF_TOOLS": joins.has_tools}
    source = re.sub(r"(IF_[A-Z]+) (.*\n)", lambda line: line[2] if wanted[line[1]] else "", _CHAT)
    if joins.has_tools:
        source = _CALL_MARKER + source + _TOOLS
    slots = {
        "DEFAULT_SYSTEM": _literal(system),
        "NO_THINKING": _literal(_NO_THINKING if switches else ""),
        "SYSTEM_TEXT": "trim" if "system" in joins.trimmed else "text",
        "TRIMMED": " ".join(map(_literal, joins.trimmed or ("",))),
        "THINK_OPEN": _marker(opening),
        "THINK_CLOSE": _marker(closing),
        "MARKER": _marker(call_marker),
        "JOINS": _cases(table),
    }
    # The slots are filled in one pass, so that no user's text is taken for one.
    source = re.sub("|".join(slots), lambda slot: slots[slot[0]], re.sub(r'PIECE\("(\w+)"\)', _PIECE, source))
    return source.removesuffix("\n")


def _cases(table: dict[str, str]) -> str:
    keys: dict[str, list[str]] = {}
    for key, text in table.items():
        keys.setdefault(text, []).append(_literal(key))
    return "\n".join(
        f"  {{{{- if eq . {' '.join(keys[text])} }}}}{{{{ {_literal(text)} }}}}{{{{ end }}}}" for text in keys
    )


def _literal(text: str) -> str:
    """A Go string. It holds no triple quote, which would end the TEMPLATE, and nothing that a Modelfile drops."""
    return "".join(one if one.isprintable() else f"\\U{ord(one):08x}" for one in json.dumps(text, ensure_ascii=False))


def _marker(text: str) -> str:
    return re.split(r'[{"\n]', text.strip())[0]
