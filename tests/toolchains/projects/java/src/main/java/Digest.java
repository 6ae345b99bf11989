import java.math.BigInteger;
import java.security.MessageDigest;
import javax.net.ssl.TrustManagerFactory;
import javax.net.ssl.X509TrustManager;

public class Digest {
    static String of(String text) throws Exception {
        return new BigInteger(1, MessageDigest.getInstance("SHA-256").digest(text.getBytes())).toString(16);
    }

    public static void main(String[] arguments) throws Exception {
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init((java.security.KeyStore) null);
        int authorities = ((X509TrustManager) trust.getTrustManagers()[0]).getAcceptedIssuers().length;
        System.out.println(of("abc") + " " + authorities);
    }
}
