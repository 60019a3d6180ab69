# Tab completion for `recipe-runner` and `python -m runner` in bash.

# Its arguments are the command that starts the runner.
_recipe_runner_complete() {
    local line=${COMP_LINE:0:COMP_POINT} candidate
    # Bash replaces only what follows the last = or : of a word.
    local word=${line##*[[:space:]]}
    local kept=${word%"${word##*["${COMP_WORDBREAKS//[^=:]/} "]}"}
    COMPREPLY=()
    while IFS= read -r candidate; do
        COMPREPLY+=("${candidate#"$kept"}")
    done < <(COMP_LINE=$line COMP_POINT=${#line} "$@" -sc query=bash 2>/dev/null)
    # The calls of compopt fail harmlessly in bash 3, which lacks it.
    compopt -o filenames +o default 2>/dev/null
    if [[ ${COMPREPLY[0]} == *[=./] ]]; then
        compopt -o nospace 2>/dev/null
        [[ ${COMPREPLY[0]} == */ ]] || compopt +o filenames 2>/dev/null
    fi
    return 0
}

_recipe_runner() {
    _recipe_runner_complete "${COMP_WORDS[0]}"
}

_recipe_runner_python() {
    if [[ ${COMP_WORDS[1]} == -m && ${COMP_WORDS[2]} == runner && $COMP_CWORD -gt 2 ]]; then
        _recipe_runner_complete "${COMP_WORDS[0]}" -m runner
    elif [[ -n $_recipe_runner_python_before ]]; then
        "$_recipe_runner_python_before" "$@"
    fi
}

# Any other use of python keeps the completion that it had.
if declare -F _completion_loader >/dev/null && ! complete -p python &>/dev/null; then
    _completion_loader python
fi
if [[ $(complete -p python 2>/dev/null) =~ -F\ ([^ ]+) ]]; then
    [[ ${BASH_REMATCH[1]} == _recipe_runner_python ]] || _recipe_runner_python_before=${BASH_REMATCH[1]}
fi
complete -F _recipe_runner recipe-runner
complete -o default -F _recipe_runner_python python python3
