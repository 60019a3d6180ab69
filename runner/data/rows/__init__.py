"""Turns raw rows of any data format into `Row`, the one type that training and scoring use.

A data format is a set of fields, such as Alpaca's `instruction`, `input` and `output`. It is
independent of the file type, which `runner.data.files` handles. The entry point is
`builder.read_rows`.

To add a data format:

1. List its fields in `formats.FORMATS`, with the field that holds the prompt first. The format is
   then detected from a file's field names. If one field holds the whole conversation, also add
   the format to `formats.CHAT_FORMATS`.
2. Turn those fields into messages in `record_conversion.py`: the prompt in `read_prompt`, and an
   answer that has a field of its own in `_read_answer`.
3. Add the format's name to `Format`, and any new field to `Column`, in `runner/config/sources.py`.
4. Add its prompt field to `prompts._FORMAT_BY_COLUMN`, so that `generate --file` accepts it.

Another name for an existing field only needs an entry in `formats.FIELD_ALIASES`.
"""
