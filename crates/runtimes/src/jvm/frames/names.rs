//! What a method is called in a stack, and whose code it is.

use ptally_base::{Language, Origin, Provenance};
use ptally_process::RuntimeFrame;

/// The JDK's packages that a loader other than the boot loader may define.
const JDK: &[&str] = &[
    "java/",
    "jdk/",
    "sun/",
    "com/sun/crypto/",
    "com/sun/net/",
    "com/sun/rowset/",
    "com/sun/security/",
    "com/sun/source/",
    "com/sun/tools/",
    "javax/annotation/processing/",
    "javax/lang/",
    "javax/script/",
    "javax/security/",
    "javax/smartcardio/",
    "javax/sql/",
    "javax/tools/",
    "javax/xml/crypto/",
];

/// The packages of widespread libraries, and of other languages' standard libraries.
const LIBRARIES: &str = "akka/ ch/qos/ clojure/ com/alibaba/ com/amazonaws/ com/azure/ \
    com/codahale/ com/datastax/ com/esotericsoftware/ com/fasterxml/ com/github/benmanes/ \
    com/github/luben/ com/google/ com/hazelcast/ com/ibm/icu/ com/lmax/ com/microsoft/sqlserver/ \
    com/mongodb/ com/mysql/ com/netflix/ com/rabbitmq/ com/squareup/ com/sun/ com/typesafe/ \
    com/zaxxer/ feign/ groovy/ io/airlift/ io/dropwizard/ io/grpc/ io/ktor/ io/lettuce/ \
    io/micrometer/ io/micronaut/ io/netty/ io/opentelemetry/ io/prometheus/ io/quarkus/ \
    io/reactivex/ io/smallrye/ io/undertow/ io/vertx/ it/unimi/ jakarta/ javassist/ javax/ jnr/ \
    junit/ kotlin/ kotlinx/ net/bytebuddy/ net/jpountz/ okhttp3/ okio/ oracle/ org/agrona/ \
    org/antlr/ org/apache/ org/aspectj/ org/bouncycastle/ org/bytedeco/ org/codehaus/ \
    org/conscrypt/ org/eclipse/ org/elasticsearch/ org/glassfish/ org/gradle/ org/h2/ \
    org/hibernate/ org/jboss/ org/jetbrains/ org/jooq/ org/jruby/ org/json/ org/junit/ org/lwjgl/ \
    org/mariadb/ org/mockito/ org/objectweb/ org/opencv/ org/openjdk/ org/postgresql/ \
    org/redisson/ org/rocksdb/ org/slf4j/ org/springframework/ org/sqlite/ org/testng/ \
    org/xerial/ org/xnio/ org/yaml/ reactor/ redis/clients/ retrofit2/ scala/ software/amazon/";

/// The frame, so far without a line, of `method` in `class`, whose name has slashes.
pub(super) fn frame(class: &str, method: &str, file: Option<&str>, is_boot: bool) -> RuntimeFrame {
    // A hidden class's name ends with its address, and a lambda's may have a serial number.
    let visible = class.split_once("+0x").map(|(name, _)| name);
    let lambda = visible.and_then(|name| Some(&name[..name.rfind("$$Lambda")? + "$$Lambda".len()]));
    let class = lambda.or(visible).unwrap_or(class);
    let is_in = |package: &str| class.starts_with(package);
    let origin = if is_boot || lambda.is_some() || JDK.iter().copied().any(is_in) {
        Origin::BuiltIn
    } else if LIBRARIES.split(' ').any(is_in) {
        Origin::Package
    } else {
        Origin::Client
    };
    let folder = &class[..class.rfind('/').map_or(0, |slash| slash + 1)];
    RuntimeFrame {
        function: format!("{}.{method}", class.replace('/', ".")),
        file: file.map(|file| format!("{folder}{file}")),
        line: None,
        provenance: Provenance {
            language: Language::Java,
            origin,
        },
        is_compiled: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_hold_no_address_and_tell_whose_code_it_is() {
        for (class, is_boot, function, origin) in [
            ("Main", false, "Main.f", Origin::Client),
            ("com/acme/A$B", false, "com.acme.A$B.f", Origin::Client),
            (
                "a/B$$Lambda$14+0x07f0",
                false,
                "a.B$$Lambda.f",
                Origin::BuiltIn,
            ),
            (
                "a/B$$Lambda+0x07f0",
                false,
                "a.B$$Lambda.f",
                Origin::BuiltIn,
            ),
            ("a/Made+0x07f0", false, "a.Made.f", Origin::Client),
            ("io/netty/Buf", false, "io.netty.Buf.f", Origin::Package),
            (
                "javax/servlet/S",
                false,
                "javax.servlet.S.f",
                Origin::Package,
            ),
            ("javax/crypto/C", true, "javax.crypto.C.f", Origin::BuiltIn),
            ("java/sql/Date", false, "java.sql.Date.f", Origin::BuiltIn),
        ] {
            let frame = frame(class, "f", None, is_boot);
            assert_eq!(
                (&*frame.function, frame.provenance.origin),
                (function, origin)
            );
        }
        let file = frame("com/acme/A$B", "f", Some("A.java"), false).file;
        assert_eq!(file.as_deref(), Some("com/acme/A.java"));
    }
}
