# shellcheck shell=bash
# The start-up file of a Bash context. Standard input is a socket to the agent, which types the cells.
#
# The shell is interactive because only then does an interrupt or an error end a cell and not the shell.

set +o history +o histexpand +o monitor
unset HISTFILE MAILCHECK

__forkling_begin() {
    __forkling_busy=1
    trap - INT
    printf '\377\0\0\0\0' >&0
}

__forkling_answer() {
    local status=$? outcome='{"evaluation":{}}' length
    # An interrupt between cells would drop half of the next one.
    trap '' INT
    PS0='' PS1='' PS2=''
    [[ $__forkling_busy ]] || return 0
    __forkling_busy=
    if ((status)); then
        printf -v outcome '{"evaluation":{"error":{"name":"ExitStatus","value":"%d","traceback":""}}}' "$status"
    fi
    printf -v length '\\0%o' "${#outcome}"
    printf '\0%b\0\0\0%s' "$length" "$outcome" >&0
}

# The redirection keeps all this out of the trace of `set -x`.
readonly PROMPT_COMMAND='{ __forkling_answer; } 2>/dev/null'
__forkling_busy=1
