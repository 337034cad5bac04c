//! What each system call's arguments and result mean. Calls are found by name, so one table
//! serves every architecture; a call that is not here is shown with six raw numbers.

use super::constants::*;
use Arg::*;
use Data::*;

/// How to show one argument.
#[derive(Clone, Copy, Debug)]
pub(super) enum Arg {
    /// A signed 32-bit number.
    Int,
    /// A signed 64-bit number.
    Long,
    /// An unsigned 64-bit number.
    Size,
    /// A number that is best read in hexadecimal.
    Hex,
    /// An address that is not followed.
    Ptr,
    /// A file descriptor.
    Fd,
    /// A descriptor or `AT_FDCWD`.
    DirFd,
    /// The address of descriptors that are not decoded.
    FdSet,
    /// A file's name.
    Path,
    /// A string that is not a file's name.
    Text,
    /// Permission bits.
    Mode,
    /// Permission bits, which count only if the flags before them create a file.
    CreateMode,
    /// A signal's number.
    Signal,
    /// Flags, or one of several constants.
    Named(&'static Names),
    /// An option of the protocol level that the argument before it names.
    SocketOption,
    /// A list of strings that ends with a null pointer.
    Argv,
    /// The same, shown only by its length: environments hold secrets.
    Envp,
    /// An address of something that the call reads.
    In(Data),
    /// An address of something that the call writes if it succeeds.
    Out(Data),
}

/// What an argument points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Data {
    /// As many bytes as the next argument says, or on the way out the result.
    Bytes,
    /// A file's name, as long as the result says.
    PathBytes,
    /// As many `iovec`s as the next argument says.
    IoVectors,
    /// A socket address whose length is, or is pointed to by, the next argument.
    Address,
    /// As many `pollfd`s as the next argument says.
    PollFds,
    Message,
    Integer,
    FdPair,
    WaitStatus,
    Stat,
    Statx,
    Timespec,
    Limit,
    SignalSet,
    SignalAction,
    CloneArgs,
    OpenHow,
    EpollEvent,
}

impl Arg {
    pub fn is_path(&self) -> bool {
        matches!(self, Path | Out(Data::PathBytes))
    }

    pub fn holds_descriptors(&self) -> bool {
        matches!(
            self,
            Fd | DirFd | FdSet | In(Data::PollFds) | Out(Data::FdPair)
        )
    }
}

/// How to show a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Returns {
    Number,
    Fd,
    Address,
    Mode,
}

#[derive(Debug)]
pub(super) struct Signature {
    pub name: &'static str,
    pub args: &'static [Arg],
    pub returns: Returns,
}

pub(super) fn find(name: &str) -> Option<&'static Signature> {
    all().find(|signature| signature.name == name)
}

pub(super) fn all() -> impl Iterator<Item = &'static Signature> {
    GROUPS.iter().copied().flatten()
}

/// Each line is `name name... (arguments) -> result;`, where the result is a number unless given.
macro_rules! signatures {
    ($($($name:ident)+ ($($arg:expr),*) $(-> $returns:ident)?;)*) => {
        &[$(&{
            const ARGS: &[Arg] = &[$($arg),*];
            const RETURNS: Returns = [$(Returns::$returns,)? Returns::Number][0];
            [$(Signature { name: stringify!($name), args: ARGS, returns: RETURNS }),+]
        }),*]
    };
}

const GROUPS: &[&[Signature]] = signatures! {
    // Files by name.
    open(Path, Named(&OPEN), CreateMode) -> Fd;
    openat(DirFd, Path, Named(&OPEN), CreateMode) -> Fd;
    openat2(DirFd, Path, In(OpenHow), Size) -> Fd;
    creat(Path, Mode) -> Fd;
    stat lstat(Path, Out(Stat));
    newfstatat(DirFd, Path, Out(Stat), Named(&AT));
    statx(DirFd, Path, Named(&AT), Hex, Out(Statx));
    statfs utime utimes(Path, Ptr);
    access(Path, Named(&ACCESS));
    faccessat(DirFd, Path, Named(&ACCESS));
    faccessat2(DirFd, Path, Named(&ACCESS), Named(&ACCESS_AT));
    readlink(Path, Out(PathBytes), Size);
    readlinkat(DirFd, Path, Out(PathBytes), Size);
    getcwd(Out(PathBytes), Size);
    chdir chroot rmdir unlink acct swapoff(Path);
    unlinkat(DirFd, Path, Named(&AT));
    mkdir chmod(Path, Mode);
    mkdirat fchmodat(DirFd, Path, Mode);
    fchmodat2(DirFd, Path, Mode, Named(&AT));
    mknod(Path, Mode, Hex);
    mknodat(DirFd, Path, Mode, Hex);
    rename link symlink pivot_root(Path, Path);
    renameat(DirFd, Path, DirFd, Path);
    renameat2(DirFd, Path, DirFd, Path, Named(&RENAME));
    linkat(DirFd, Path, DirFd, Path, Named(&AT));
    symlinkat(Path, DirFd, Path);
    chown lchown(Path, Int, Int);
    fchownat(DirFd, Path, Int, Int, Named(&AT));
    truncate(Path, Long);
    utimensat(DirFd, Path, Ptr, Named(&AT));
    futimesat(DirFd, Path, Ptr);
    getxattr lgetxattr(Path, Text, Out(Bytes), Size);
    setxattr lsetxattr(Path, Text, In(Bytes), Size, Hex);
    listxattr llistxattr(Path, Out(Bytes), Size);
    removexattr lremovexattr(Path, Text);
    mount(Path, Path, Text, Hex, Ptr);
    umount2 swapon(Path, Hex);
    open_tree(DirFd, Path, Hex) -> Fd;
    move_mount(DirFd, Path, DirFd, Path, Hex);
    name_to_handle_at(DirFd, Path, Ptr, Ptr, Named(&AT));
    inotify_add_watch(Fd, Path, Hex);
    umask(Mode) -> Mode;

    // Descriptors.
    read(Fd, Out(Bytes), Size);
    write(Fd, In(Bytes), Size);
    pread64(Fd, Out(Bytes), Size, Long);
    pwrite64(Fd, In(Bytes), Size, Long);
    readv(Fd, Out(IoVectors), Int);
    writev(Fd, In(IoVectors), Int);
    preadv preadv2(Fd, Out(IoVectors), Int, Long);
    pwritev pwritev2(Fd, In(IoVectors), Int, Long);
    close fsync fdatasync syncfs fchdir(Fd);
    close_range(Int, Int, Hex);
    lseek(Fd, Long, Named(&SEEK));
    fstat(Fd, Out(Stat));
    fstatfs timerfd_gettime(Fd, Ptr);
    getdents getdents64(Fd, Ptr, Size);
    ioctl(Fd, Named(&IOCTL), Hex);
    fcntl(Fd, Named(&FCNTL), Hex);
    flock(Fd, Named(&LOCK));
    dup(Fd) -> Fd;
    dup2(Fd, Fd) -> Fd;
    dup3(Fd, Fd, Named(&DESCRIPTOR)) -> Fd;
    pipe(Out(FdPair));
    pipe2(Out(FdPair), Named(&DESCRIPTOR));
    ftruncate(Fd, Long);
    fallocate(Fd, Hex, Long, Long);
    fadvise64(Fd, Long, Size, Named(&FILE_ADVICE));
    readahead(Fd, Long, Size);
    sync_file_range(Fd, Long, Long, Hex);
    fchmod(Fd, Mode);
    fchown(Fd, Int, Int);
    fgetxattr(Fd, Text, Out(Bytes), Size);
    fsetxattr(Fd, Text, In(Bytes), Size, Hex);
    flistxattr(Fd, Out(Bytes), Size);
    fremovexattr(Fd, Text);
    sendfile(Fd, Fd, Ptr, Size);
    splice copy_file_range(Fd, Ptr, Fd, Ptr, Size, Hex);
    tee(Fd, Fd, Size, Hex);
    vmsplice(Fd, In(IoVectors), Size, Hex);
    poll(In(PollFds), Size, Int);
    ppoll(In(PollFds), Size, In(Timespec), In(SignalSet), Size);
    select(Int, FdSet, FdSet, FdSet, Ptr);
    pselect6(Int, FdSet, FdSet, FdSet, In(Timespec), Ptr);
    epoll_create eventfd(Int) -> Fd;
    epoll_create1 inotify_init1 userfaultfd(Named(&DESCRIPTOR)) -> Fd;
    epoll_ctl(Fd, Named(&EPOLL_CTL), Fd, In(EpollEvent));
    epoll_wait(Fd, Ptr, Int, Int);
    epoll_pwait(Fd, Ptr, Int, Int, In(SignalSet), Size);
    epoll_pwait2(Fd, Ptr, Int, In(Timespec), In(SignalSet), Size);
    eventfd2 pidfd_open(Int, Named(&DESCRIPTOR)) -> Fd;
    pidfd_getfd(Fd, Int, Hex) -> Fd;
    inotify_init() -> Fd;
    inotify_rm_watch listen(Fd, Int);
    memfd_create(Text, Named(&MEMFD)) -> Fd;
    timerfd_create(Named(&CLOCK), Named(&DESCRIPTOR)) -> Fd;
    timerfd_settime(Fd, Hex, Ptr, Ptr);
    signalfd(Fd, In(SignalSet), Size) -> Fd;
    signalfd4(Fd, In(SignalSet), Size, Named(&DESCRIPTOR)) -> Fd;
    io_uring_setup(Int, Ptr) -> Fd;
    io_uring_enter(Fd, Int, Int, Hex, Ptr, Size);
    io_uring_register(Fd, Int, Ptr, Int);
    perf_event_open(Ptr, Int, Int, Fd, Hex) -> Fd;

    // Memory.
    brk(Ptr) -> Address;
    mmap mmap2(Ptr, Size, Named(&PROTECTION), Named(&MAP), Fd, Hex) -> Address;
    munmap mlock munlock(Ptr, Size);
    mremap(Ptr, Size, Size, Named(&REMAP), Ptr) -> Address;
    mprotect(Ptr, Size, Named(&PROTECTION));
    pkey_mprotect(Ptr, Size, Named(&PROTECTION), Int);
    madvise(Ptr, Size, Named(&MEMORY_ADVICE));
    msync(Ptr, Size, Named(&SYNC));
    mlock2 mseal(Ptr, Size, Hex);
    mincore(Ptr, Size, Ptr);
    mlockall personality(Hex);
    shmget(Hex, Size, Mode);
    shmat(Int, Ptr, Hex) -> Address;
    shmctl msgctl(Int, Int, Ptr);
    membarrier(Int, Hex, Int);
    process_vm_readv process_vm_writev(Int, Ptr, Size, Ptr, Size, Hex);

    // Processes and threads.
    execve(Path, Argv, Envp);
    execveat(DirFd, Path, Argv, Envp, Named(&AT));
    clone(Named(&CLONE), Ptr, Ptr, Ptr, Ptr);
    clone3(In(CloneArgs), Size);
    unshare(Named(&CLONE));
    setns(Fd, Named(&CLONE));
    exit exit_group getpgid getsid setuid setgid setfsuid setfsgid alarm(Int);
    sched_getscheduler sched_get_priority_max sched_get_priority_min(Int);
    timer_delete timer_getoverrun(Int);
    wait4(Int, Out(WaitStatus), Named(&WAIT), Ptr);
    waitid(Named(&WAIT_FOR), Int, Ptr, Named(&WAIT), Ptr);
    fork vfork getpid getppid gettid getuid geteuid getgid getegid getpgrp setsid();
    sched_yield pause sync munlockall rt_sigreturn restart_syscall();
    setpgid setreuid setregid getpriority(Int, Int);
    setresuid setresgid setpriority(Int, Int, Int);
    getresuid getresgid(Out(Integer), Out(Integer), Out(Integer));
    getgroups setgroups getrusage getitimer sched_getparam sched_setparam(Int, Ptr);
    setitimer(Int, Ptr, Ptr);
    set_tid_address uname sysinfo times time shmdt(Ptr);
    capget capset sigaltstack gettimeofday settimeofday(Ptr, Ptr);
    set_robust_list(Ptr, Size);
    rseq(Ptr, Size, Hex, Hex);
    prctl(Named(&PRCTL), Hex, Hex, Hex, Hex);
    arch_prctl(Named(&ARCH_PRCTL), Ptr);
    seccomp(Int, Hex, Ptr);
    ptrace(Hex, Int, Ptr, Ptr);
    getrlimit(Named(&RESOURCE), Out(Limit));
    setrlimit(Named(&RESOURCE), In(Limit));
    prlimit64(Int, Named(&RESOURCE), In(Limit), Out(Limit));
    sched_getaffinity sched_setaffinity(Int, Size, Ptr);
    sched_setscheduler(Int, Int, Ptr);
    getcpu(Out(Integer), Out(Integer), Ptr);
    getrandom(Ptr, Size, Named(&RANDOM));
    futex(Ptr, Named(&FUTEX), Int, Ptr, Ptr, Hex);

    // Signals and time.
    kill tkill(Int, Signal);
    tgkill(Int, Int, Signal);
    pidfd_send_signal(Fd, Signal, Ptr, Hex);
    rt_sigqueueinfo(Int, Signal, Ptr);
    rt_tgsigqueueinfo(Int, Int, Signal, Ptr);
    rt_sigaction(Signal, In(SignalAction), Out(SignalAction), Size);
    rt_sigprocmask(Named(&MASK_CHANGE), In(SignalSet), Out(SignalSet), Size);
    rt_sigsuspend(In(SignalSet), Size);
    rt_sigpending(Out(SignalSet), Size);
    rt_sigtimedwait(In(SignalSet), Ptr, In(Timespec), Size);
    nanosleep(In(Timespec), Ptr);
    clock_nanosleep(Named(&CLOCK), Named(&TIMER), In(Timespec), Ptr);
    clock_gettime clock_getres(Named(&CLOCK), Out(Timespec));
    clock_settime(Named(&CLOCK), In(Timespec));
    timer_create(Named(&CLOCK), Ptr, Out(Integer));
    timer_settime(Int, Named(&TIMER), Ptr, Ptr);

    // Sockets.
    socket(Named(&FAMILY), Named(&SOCKET), Int) -> Fd;
    socketpair(Named(&FAMILY), Named(&SOCKET), Int, Out(FdPair));
    bind connect(Fd, In(Address), Int);
    accept(Fd, Out(Address), Out(Integer)) -> Fd;
    accept4(Fd, Out(Address), Out(Integer), Named(&SOCKET_FLAGS)) -> Fd;
    getsockname getpeername(Fd, Out(Address), Out(Integer));
    shutdown(Fd, Named(&SHUTDOWN));
    sendto(Fd, In(Bytes), Size, Named(&MESSAGE), In(Address), Int);
    recvfrom(Fd, Out(Bytes), Size, Named(&MESSAGE), Out(Address), Out(Integer));
    sendmsg(Fd, In(Message), Named(&MESSAGE));
    recvmsg(Fd, Out(Message), Named(&MESSAGE));
    sendmmsg(Fd, Ptr, Int, Named(&MESSAGE));
    recvmmsg(Fd, Ptr, Int, Named(&MESSAGE), In(Timespec));
    setsockopt(Fd, Named(&SOCKET_LEVEL), SocketOption, In(Integer), Int);
    getsockopt(Fd, Named(&SOCKET_LEVEL), SocketOption, Out(Integer), Out(Integer));
};
