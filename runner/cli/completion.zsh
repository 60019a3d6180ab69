# Tab completion for `recipe-runner` and `python -m runner` in zsh.

# Its arguments are the command that starts the runner.
_recipe_runner_complete() {
    local line="${words[1,CURRENT-1]} ${(Q)PREFIX}"
    local -a candidates
    candidates=(${(f)"$(COMP_LINE=$line COMP_POINT=${#line} "$@" -sc query=zsh 2>/dev/null)"})
    # A candidate that ends in one of these is not a whole word yet, so no space follows it.
    compadd -S '' -- ${(M)candidates:#*[=./]}
    compadd -- ${candidates:#*[=./]}
}

_recipe_runner() {
    _recipe_runner_complete ${(Q)words[1]}
}

_recipe_runner_python() {
    if [[ $words[2] == -m && $words[3] == runner && $CURRENT -gt 3 ]]; then
        _recipe_runner_complete ${(Q)words[1]} -m runner
    else
        _python "$@"
    fi
}

(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _recipe_runner recipe-runner
compdef _recipe_runner_python python python3
